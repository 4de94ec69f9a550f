# The one description of tensord's build. `make help` lists the targets.

PREFIX ?= /usr/local
# Link-time optimisation takes a tenth off a small request. Fat objects let the static library, and
# tests, do without it.
LTO := $(if $(findstring Free Software,$(shell $(CC) --version 2>/dev/null)),-flto=auto -ffat-lto-objects)
CFLAGS ?= -O3 -g $(LTO)
VENV ?= .venv
# Only the command line sets these: conda exports its own BUILD, and some clusters their own DATA.
BUILD := build
DATA :=
VERSION := $(shell sed -n 's/.*TENSORD_VERSION "\(.*\)"/\1/p' tensor/tensord_types.h)

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all help install clean demo test test-c test-python sanitize lint format bench wheel

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-13s %s\n", $$1, $$2}' Makefile $(wildcard tests/*.mk)

# What users run. Each installs what it lacks, and then calls make again to build with it.

SUBMAKE = $(MAKE) --no-print-directory -j$(shell nproc)
RUN = PYTHONPATH="$(CURDIR)/client/python" $(VENV)/bin/python
need = @VENV=$(VENV) scripts/provide $(1)
# Another compiler's warnings stop the tests, but not someone who only wants to use tensord.
all demo: export WERROR :=

all: ## Build the daemon, libtensord and the C examples
	$(call need,build)
	@$(SUBMAKE) programs

demo: ## Train on Fashion-MNIST from one shared copy (DATA=folder to use your own files)
	$(call need,build demo $(if $(DATA),,dataset))
	@$(SUBMAKE) programs package
	$(RUN) examples/demo.py --daemon $(BUILD)/tensord --reader $(BUILD)/read_store $(if $(DATA),"$(DATA)")

test: test-c test-python ## Run all tests

test-c: ## Run the C tests
	$(call need,build test-c)
	@$(SUBMAKE) run-c-tests

test-python: ## Run the Python and whole-system tests (ARGS=... goes to pytest)
	$(call need,build test)
	@$(SUBMAKE) programs package
	$(RUN) -m pytest $(ARGS)

sanitize: ## Run the tests under ASan and UBSan, and under TSan
	$(call need,build test-c test)
	@$(SUBMAKE) package
	@$(SUBMAKE) sanitized BUILD=$(BUILD)/asan CFLAGS="-O1 -g -fsanitize=address,undefined -fno-sanitize-recover=all"
	@$(SUBMAKE) sanitized BUILD=$(BUILD)/tsan CFLAGS="-O1 -g -fsanitize=thread"

lint: ## Check formatting, clang-tidy, ruff and mypy
	$(call need,build test-c lint)
	$(VENV)/bin/clang-format --dry-run --Werror $(C_FILES)
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/ruff check .
	$(VENV)/bin/mypy
	@$(SUBMAKE) tidy

format: ## Format all code
	$(call need,lint)
	$(VENV)/bin/clang-format -i $(C_FILES)
	$(VENV)/bin/ruff format .

bench: ## Time tensord beside its peers, and draw docs/speed.svg (ARGS=... picks rows by name)
	$(call need,build bench dataset)
	@$(SUBMAKE) package $(BUILD)/bench_c
	$(RUN) bench/run.py --c-program $(BUILD)/bench_c $(ARGS)

wheel: ## Build a self-contained wheel in dist/
	$(call need,build wheel)
	$(VENV)/bin/python -m build --wheel

install: all ## Install the daemon, libtensord, units and man pages under PREFIX (and DESTDIR)
	install -D -t "$(DESTDIR)$(PREFIX)/bin" $(BUILD)/tensord
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/include" client/c/tensord.h tensor/tensord_types.h
	install -D -m 644 -t "$(DESTDIR)$(PREFIX)/lib" $(BUILD)/libtensord.a $(BUILD)/$(SONAME)
	ln -sf $(SONAME) "$(DESTDIR)$(PREFIX)/lib/libtensord.so"
	mkdir -p "$(DESTDIR)$(PREFIX)/lib/pkgconfig"
	sed -e 's|@PREFIX@|$(PREFIX)|; s|@VERSION@|$(VERSION)|; s|@LIBS@|$(MSGPACK_LIBS) -lm|' \
	    client/c/tensord.pc.in > "$(DESTDIR)$(PREFIX)/lib/pkgconfig/tensord.pc"
	@if [ -z "$(DESTDIR)" ] && [ "$(PREFIX)" = /usr/local ]; then ldconfig; fi

clean: ## Remove what was built, except the virtual environment
	rm -rf $(BUILD) dist $(PACKAGE)/_native.abi3.so $(PACKAGE)/_daemon

# The build itself

# msgpack-c renamed its package in version 6.
MSGPACK := $(shell pkg-config --exists msgpack-c 2>/dev/null && echo msgpack-c || echo msgpack)
MSGPACK_LIBS := $(shell pkg-config --libs $(MSGPACK) 2>/dev/null)
UV_LIBS := $(shell pkg-config --libs libuv 2>/dev/null)
# What goes into the Python package must not need these libraries where it is installed.
statically = -Wl,-Bstatic $(1) -Wl,-Bdynamic
UV_ARCHIVE := $(shell pkg-config --libs libuv-static 2>/dev/null | sed 's/ *-l\(pthread\|dl\|rt\)\b//g')

PYTHON := $(VENV)/bin/python
PYTHON_INCLUDES = $(shell "$(PYTHON)" -c 'import numpy, shlex, sysconfig; \
    print(shlex.join(["-isystem", sysconfig.get_path("include"), "-isystem", numpy.get_include()]))')
INCLUDES := -I. -Itensor -Iclient/c \
    $(patsubst -I%,-isystem %,$(shell pkg-config --cflags $(MSGPACK) libuv libxxhash 2>/dev/null))
WERROR ?= -Werror
LANGUAGE := -std=gnu11 -D_GNU_SOURCE= -Wall -Wextra -Wshadow -Wconversion -Wvla -Wundef \
    -Wmissing-prototypes -Wno-missing-field-initializers
COMPILE = $(CC) $(LANGUAGE) $(WERROR) $(INCLUDES) -fPIC -fvisibility=hidden -pthread $(CPPFLAGS) $(CFLAGS)
LINK = $(CC) -pthread $(CFLAGS) $(LDFLAGS)

# `make NVCC=` leaves CUDA out. Only headers are taken from the toolkit: the driver is opened at run time.
TOOLKIT := $(firstword $(realpath $(shell command -v nvcc) /usr/local/cuda/bin/nvcc))
cuda_headers = $(dir $(firstword $(wildcard $(addprefix $(dir $(1))../,include/cudaTypedefs.h targets/*/include/cudaTypedefs.h))))
IS_CUDA_12 := $(if $(TOOLKIT),$(shell grep -ls cuGetProcAddress_v12000 $(call cuda_headers,$(TOOLKIT))cudaTypedefs.h))
NVCC := $(if $(IS_CUDA_12),$(TOOLKIT))
CUDA_ARCHITECTURES := -arch=all-major
CUDA_INCLUDES := $(if $(NVCC),-isystem $(call cuda_headers,$(NVCC)))
LEFT_OUT := shm/gpu_$(if $(NVCC),absent,cuda).c
KERNEL_IMAGE := $(BUILD)/shm/gpu_kernel.fatbin
INCLUDES += $(CUDA_INCLUDES) -DGPU_KERNEL_IMAGE='"$(KERNEL_IMAGE)"'

objects = $(patsubst %.c,$(BUILD)/%.o,$(filter-out $(LEFT_OUT),$(wildcard $(addsuffix /*.c,$(1)))))
CORE := $(call objects,tensor shm proto snapshot)
DAEMON := $(call objects,daemon daemon/replay) $(CORE)
LIBRARY := $(call objects,client/c client/c/replay) $(CORE)
EXTENSION := $(call objects,client/python/ext)
EXAMPLES := $(patsubst examples/%.c,$(BUILD)/%,$(wildcard examples/*.c))
C_TESTS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/c/test_*.c))
C_FILES := $(wildcard $(addsuffix /*.[ch],tensor shm proto snapshot daemon daemon/replay client/c client/c/replay client/python/ext tests/c tests/cuda tests/faults tests/fuzz examples bench)) shm/gpu_kernel.cu
SONAME := libtensord.so.0
PACKAGE := client/python/tensord

.PHONY: programs package run-c-tests sanitized tidy
programs: $(BUILD)/tensord $(BUILD)/$(SONAME) $(BUILD)/libtensord.a $(EXAMPLES)
	@:
package: $(PACKAGE)/_native.abi3.so $(PACKAGE)/_daemon
	@:

$(BUILD)/%.o: %.c Makefile
	@mkdir -p $(@D)
	@echo "  CC $<"
	@$(COMPILE) $(if $(findstring client/python,$<),$(PYTHON_INCLUDES)) -MMD -MP -c $< -o $@

$(KERNEL_IMAGE): shm/gpu_kernel.cu shm/gpu_kernel.h shm/number.h tensor/tensord_types.h
	@mkdir -p $(@D)
	@echo "  NVCC $<"
	@$(NVCC) -I. -std=c++17 -O3 -allow-unsupported-compiler -fatbin $(CUDA_ARCHITECTURES) $< -o $@
$(BUILD)/shm/gpu_cuda.o: $(KERNEL_IMAGE)

.PHONY: no-cuda
$(BUILD)/shm/gpu_absent.o: | no-cuda
no-cuda:
	@echo "CUDA is left out of this build, since there is no nvcc of version 12 or later."

$(BUILD)/tensord: $(DAEMON)
	@$(LINK) $^ $(UV_LIBS) $(MSGPACK_LIBS) -lm -o $@

$(BUILD)/$(SONAME): $(LIBRARY)
	@$(LINK) -shared -Wl,-soname,$(SONAME),-z,nodelete $^ $(MSGPACK_LIBS) -lm -o $@

# One object whose internal names are local, so that they cannot clash with a program's.
$(BUILD)/libtensord.a: $(LIBRARY)
	@$(CC) -r -nostdlib -fno-lto $^ -o $(BUILD)/libtensord.o
	@$(shell $(CC) -print-prog-name=objcopy) --localize-hidden -R '.gnu.lto_*' -R '.gnu.debuglto_*' $(BUILD)/libtensord.o
	@$(AR) rcs $@ $(BUILD)/libtensord.o

$(EXAMPLES): $(BUILD)/%: $(BUILD)/examples/%.o $(BUILD)/libtensord.a
	@$(LINK) $^ $(MSGPACK_LIBS) -lm -o $@

$(BUILD)/bench_c: $(call objects,bench) $(BUILD)/libtensord.a
	@$(LINK) $^ $(MSGPACK_LIBS) -lm -o $@

$(PACKAGE)/_native.abi3.so: $(EXTENSION) $(LIBRARY) client/python/ext/exports.map
	@$(LINK) -shared -Wl,--version-script=$(filter %.map,$^) $(filter %.o,$^) $(call statically,$(MSGPACK_LIBS)) -lm -o $@

$(PACKAGE)/_daemon: $(DAEMON)
	@$(LINK) $^ $(call statically,$(UV_ARCHIVE) $(MSGPACK_LIBS)) -ldl -lm -o $@

$(BUILD)/tests/c/test_%: $(BUILD)/tests/c/test_%.o $(BUILD)/tests/c/harness.o $(LIBRARY)
	@$(LINK) -fno-lto $^ $(MSGPACK_LIBS) -lcmocka -lm -o $@

run-c-tests: $(C_TESTS) $(BUILD)/tensord
	@for test in $(C_TESTS); do TENSORD_DAEMON=$(abspath $(BUILD)/tensord) $$test || exit; done

# Python itself is not instrumented, so its tests check the daemon, and the C tests both sides.
# Findings go to files, since nobody sees the exit status of a daemon that a client has started.
FINDINGS := $(abspath $(BUILD))/finding
sanitized: export ASAN_OPTIONS = log_path='$(FINDINGS)'
sanitized: export UBSAN_OPTIONS = log_path='$(FINDINGS)'
sanitized: export TSAN_OPTIONS = log_path='$(FINDINGS)'
sanitized: $(C_TESTS) $(BUILD)/tensord $(EXAMPLES)
	rm -f "$(FINDINGS)".*
	$(MAKE) --no-print-directory run-c-tests && \
	    TENSORD_DAEMON="$(abspath $(BUILD))/tensord" $(RUN) -m pytest -m "not plain_build"; \
	    status=$$?; ! cat "$(FINDINGS)".* 2>/dev/null && exit $$status

tidy: $(patsubst %.c,$(BUILD)/%.tidy,$(filter-out $(if $(NVCC),,$(LEFT_OUT)),$(filter %.c,$(C_FILES))))
	@:
$(BUILD)/%.tidy: %.c $(filter %.h,$(C_FILES)) .clang-tidy
	@mkdir -p $(@D)
	@echo "  TIDY $<"
	@clang-tidy --quiet $< -- $(LANGUAGE) $(INCLUDES) $(PYTHON_INCLUDES) > $@.log 2>&1 || { cat $@.log; false; }
	@touch $@

-include $(wildcard tests/*.mk)
-include systemd/install.mk
-include $(shell find $(BUILD) -maxdepth 5 -name '*.d' -not -path '$(BUILD)/?san/*' 2>/dev/null)
