# The libFuzzer targets of tests/fuzz/, under ASan and UBSan.

.PHONY: fuzz test-fuzz fuzzers

FUZZ_TARGETS := $(patsubst tests/fuzz/fuzz_%.c,%,$(wildcard tests/fuzz/fuzz_*.c))
FUZZ_SECONDS := 600
FUZZ := $(BUILD)/fuzz
FUZZ_CFLAGS := -O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all
build_fuzzers = $(SUBMAKE) fuzzers CC=clang NVCC= BUILD=$(1) CFLAGS="$(2)"

fuzz: ## Fuzz for ten minutes a target (FUZZ_SECONDS=..., FUZZ_TARGETS=...)
	$(call need,build fuzz)
	@$(SUBMAKE) $(BUILD)/tensord
	@$(call build_fuzzers,$(FUZZ),$(FUZZ_CFLAGS))
	@$(SUBMAKE) $(FUZZ_TARGETS:%=long-fuzz-%)

test: test-fuzz
test-fuzz: ## Fuzz briefly, from a fixed seed
	$(call need,build fuzz)
	@$(SUBMAKE) $(BUILD)/tensord
	@$(call build_fuzzers,$(FUZZ),$(FUZZ_CFLAGS))
	@$(SUBMAKE) $(FUZZ_TARGETS:%=short-fuzz-%)

# TARGET, CORPUS, OPTIONS. To see a finding again, give its file to the target in the corpus's place.
run_fuzzer = mkdir -p $(2) && TENSORD_DAEMON=$(BUILD)/tensord $(FUZZ)/fuzz_$(1) -timeout=120 \
    -max_len=8192 -artifact_prefix=$(FUZZ)/$(1)- $(3) $(2) > $(2).log 2>&1 || \
    { tail -n 80 $(2).log; exit 1; }; sed -n 's/^\#\([0-9]*\).DONE *cov: \([0-9]*\).*/$(1): \1 runs reached \2 edges/p' $(2).log

long-fuzz-%:
	@$(call run_fuzzer,$*,$(FUZZ)/corpus/$*,-max_total_time=$(FUZZ_SECONDS))

short-fuzz-%:
	@rm -rf $(FUZZ)/short/$*
	@$(call run_fuzzer,$*,$(FUZZ)/short/$*,-seed=1 -reload=0 -runs=5000)

fuzzers: $(FUZZ_TARGETS:%=$(BUILD)/fuzz_%)
	@:

fuzz_objects = $(patsubst %,$(BUILD)/tests/fuzz/%.o,$(1))
IN_PROCESS_DAEMON := $(call fuzz_objects,stage scripts values mutator) $(filter-out %/main.o,$(DAEMON))
$(BUILD)/fuzz_steps: $(call fuzz_objects,oracle) $(CORE)
$(BUILD)/fuzz_requests $(BUILD)/fuzz_snapshots: $(IN_PROCESS_DAEMON)
$(BUILD)/fuzz_replies: $(call fuzz_objects,values mutator tours) $(LIBRARY)

# The linker sends calls to the stand-ins that the target's files declare with WRAPPED.
$(FUZZ_TARGETS:%=$(BUILD)/fuzz_%): $(BUILD)/%: $(call fuzz_objects,% fuzz)
	@$(LINK) -fsanitize=fuzzer $^ $(UV_LIBS) $(MSGPACK_LIBS) -lm -o $@ \
	    $$(sed -n 's/^WRAPPED(\(.*\));/-Wl,--wrap=\1/p' $(patsubst $(BUILD)/%.o,%.c,$(filter $(BUILD)/tests/%,$^)))
