// Definitions that every file uses: scope guards, ownership transfer, units and string helpers.
#pragma once

#include <assert.h>
#include <dirent.h>
#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h> // MIN, MAX, roundup
#include <unistd.h>

#define ARRAY_SIZE(a) (sizeof(a) / sizeof((a)[0]))

// Three-way comparison for qsort(): -1, 0 or 1.
#define COMPARE(a, b) (((a) > (b)) - ((a) < (b)))

#define KIB UINT64_C(1024)
#define MIB (1024 * KIB)
#define GIB (1024 * MIB)

#define NS_PER_US UINT64_C(1000)
#define NS_PER_MS UINT64_C(1000000)
#define NS_PER_S UINT64_C(1000000000)

// Exit statuses in addition to EXIT_SUCCESS and EXIT_FAILURE.
enum {
	EXIT_USAGE = 2,
	EXIT_TRY_AGAIN = 75,
};

#define _printf_(format_index, first_argument_index) \
	__attribute__((format(printf, format_index, first_argument_index)))
#define _always_inline_ inline __attribute__((always_inline))
#define _cleanup_(function) __attribute__((cleanup(function)))

// Defines DESTRUCTORp(), for `_cleanup_(DESTRUCTORp) TYPE x = NULL`.
#define DEFINE_CLEANUP(type, destructor)          \
	static inline void destructor##p(type *p) \
	{                                         \
		if (*p)                           \
			destructor(*p);           \
	}

static inline void freep(void *p)
{
	free(*(void **)p);
}

// Closes *fd if it is open, and leaves it -1.
static inline void closep(int *fd)
{
	if (*fd >= 0)
		close(*fd);
	*fd = -1;
}

DEFINE_CLEANUP(FILE *, fclose)
DEFINE_CLEANUP(DIR *, closedir)

#define _cleanup_free_ _cleanup_(freep)
#define _cleanup_close_ _cleanup_(closep)
#define _cleanup_fclose_ _cleanup_(fclosep)
#define _cleanup_closedir_ _cleanup_(closedirp)

#define take_ptr(p)                         \
	({                                  \
		typeof(*(p)) taken_ = *(p); \
		*(p) = NULL;                \
		taken_;                     \
	})

static inline int take_fd(int *fd)
{
	int taken = *fd;
	*fd = -1;
	return taken;
}

static inline bool streq(const char *a, const char *b)
{
	return strcmp(a, b) == 0;
}

// Returns the part of `text` after `prefix`, or NULL if `text` does not start with `prefix`.
static inline const char *skip_prefix(const char *text, const char *prefix)
{
	size_t n = strlen(prefix);
	return strncmp(text, prefix, n) == 0 ? text + n : NULL;
}

static inline bool has_suffix(const char *text, const char *suffix)
{
	size_t n = strlen(text), m = strlen(suffix);
	return n >= m && streq(text + n - m, suffix);
}
