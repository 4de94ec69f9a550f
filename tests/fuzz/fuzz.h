// What every fuzz target has.
#pragma once

#include <stdio.h>

#include "tensor/error.h"

// libFuzzer calls these. The first is in fuzz.c, and calls fuzz_start.
int LLVMFuzzerInitialize(int *argc, char ***argv);
int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length);

// Sets the target up, and if `wants_seeds` calls seed_add for each input to start from.
void fuzz_start(bool wants_seeds);
void seed_add(const void *bytes, size_t length);

// Makes a finding of the input, unless the condition holds.
#define CHECK(condition) ((condition) ? (void)0 : check_failed(#condition, __FILE__, __LINE__))
#define CHECK_OK(call) CHECK((call) == TENSORD_OK)
_Noreturn void check_failed(const char *condition, const char *file, int line);

// A bit for each of the first 64 descriptors that is open.
uint64_t open_descriptors(void);

// Declares a stand-in, and the real function, for one that fuzz.mk has the linker wrap.
#define WRAPPED(name) __typeof__(name) __wrap_##name, __real_##name
#define COUNT_OF(array) (sizeof(array) / sizeof *(array))
