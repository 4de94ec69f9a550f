# Fails each allocation and system call in turn. tests/faults/inject.h says how.

.PHONY: test-faults run-fault-tests

test-faults: ## Fail each allocation and system call in turn (ARGS=... picks scenarios)
	$(call need,build)
	@$(SUBMAKE) run-fault-tests

FAULTS := $(BUILD)/tests/faults
FAULT_WRAPPERS := $(addprefix $(FAULTS)/,inject.o wrap_heap.o wrap_system.o wrap_driver.o)
FAULT_SWEEP := $(filter-out $(FAULT_WRAPPERS) %/in_daemon.o,$(call objects,tests/faults))
NM := $(shell $(CC) -print-prog-name=nm)
OBJCOPY := $(shell $(CC) -print-prog-name=objcopy)

# Makes one object of $(2), whose calls go to the wrappers that the objects $(1) define.
define redirect
@$(NM) --defined-only $(1) | sed -n 's/.* T faulty_\(.*\)/\1 faulty_\1/p' > $@.names
@$(CC) -r -nostdlib -fno-lto $(2) -o $@.whole
@$(OBJCOPY) --redefine-syms $@.names -R '.gnu.lto_*' -R '.gnu.debuglto_*' $@.whole $@
endef

$(FAULTS)/daemon-alone.o: $(DAEMON) $(FAULT_WRAPPERS) $(FAULTS)/in_daemon.o
$(FAULTS)/library-alone.o: $(LIBRARY) $(FAULT_WRAPPERS)
$(FAULTS)/%-alone.o: tests/faults/infallible.txt
	$(call redirect,$(filter $(FAULTS)/%,$^),$(filter-out $(FAULTS)/% %.txt,$^))
	@grep -v '^#' $< | tr -s ' \n' '\n' > $@.infallible
	@if $(NM) -u $@ | sed 's/.* //' | grep -v ^faulty_ | grep -Evxf $@.infallible; then \
	    echo "Wrap the calls above in tests/faults/, or list them in $<." >&2; false; fi

$(FAULTS)/daemon-whole.o: $(FAULTS)/daemon-alone.o
	$(call redirect,$(FAULTS)/wrap_heap.o,$< $(call statically,$(UV_ARCHIVE) $(MSGPACK_LIBS)))
$(FAULTS)/library-whole.o: $(FAULTS)/library-alone.o
	$(call redirect,$(FAULTS)/wrap_heap.o,$< $(call statically,$(MSGPACK_LIBS)))

$(FAULTS)/tensord: $(FAULTS)/daemon-whole.o $(FAULT_WRAPPERS) $(FAULTS)/in_daemon.o
	@$(LINK) -fno-lto $^ -ldl -lm -o $@
$(FAULTS)/sweep: $(FAULTS)/library-whole.o $(FAULT_WRAPPERS) $(FAULT_SWEEP)
	@$(LINK) -fno-lto $^ -lm -o $@

# All of them would take TSan too long, so it gets those in which a failure crosses threads.
FAULT_SCENARIOS := $(if $(findstring -fsanitize=thread,$(CFLAGS)),waiting releases_pile_up \
    gathers_on_workers assignments_on_workers sampling_on_workers snapshots reading_on_gpu)

run-fault-tests: $(FAULTS)/sweep $(FAULTS)/tensord $(if $(NVCC),standin)
	@$(WITH_STANDIN) FAULTS_HAS_GPU=$(NVCC) TENSORD_DAEMON=$(abspath $(FAULTS)/tensord) \
	    $(FAULTS)/sweep $(or $(if $(filter run-fault-tests,$(MAKECMDGOALS)),$(ARGS)),$(FAULT_SCENARIOS))
run-c-tests: run-fault-tests
