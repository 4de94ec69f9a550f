// What the C tests share: CMocka, seeded random numbers, and a check for leaks around each test.
#pragma once

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

// It needs the headers above.
#include <cmocka.h>

#include "client/c/tensord.h"
#include "tensor/error.h"

#define assert_ok(call) check_status(call, TENSORD_OK, "", __FILE__, __LINE__)
#define assert_fails(call, status, words) check_status(call, status, words, __FILE__, __LINE__)
void check_status(tensord_status status, tensord_status expected, const char *words,
                  const char *file, int line);

// From 0 to `bound - 1`, and the same in every run.
int64_t random_below(int64_t bound);

// Batches that were ordered and never taken come back once their replies have been read.
void await_empty(tensord_store *store);

// The descriptors and tensord mappings that the process has.
int count_resources(void);
int remember_resources(void **state);
int compare_resources(void **state);
#define TEST(function)                                                                             \
    cmocka_unit_test_setup_teardown(function, remember_resources, compare_resources)
