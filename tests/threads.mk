# tests/c/test_threads.c has the daemon in its own process, where TSan sees both ends of each ring.

$(BUILD)/tests/c/test_threads: $(filter-out %/main.o,$(DAEMON))
$(BUILD)/tests/c/test_threads: private MSGPACK_LIBS += $(UV_LIBS) -Wl,--wrap=memfd_map,--wrap=munmap
