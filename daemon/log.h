// Lines on stderr, with a priority in front when that is the journal. Pass users' text as QUOTED.
#pragma once

// Before any thread starts.
void log_open(void);

__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);
__attribute__((format(printf, 1, 2))) void log_warning(const char *format, ...);
__attribute__((format(printf, 1, 2))) void log_error(const char *format, ...);
