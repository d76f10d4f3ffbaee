#include "recorder/sampler/kernel_text.h"

#include "common/base.h"

// A line is "ADDRESS TYPE NAME". The image's symbols are sorted by address and come first, so
// reading stops before the names of modules and BPF programs.
void kernel_text_read_ranges(struct shared *shared)
{
	const struct {
		const char *suffix;
		__u64 *address;
	} symbols[] = {
		{ " _stext\n", &shared->kernel_start },
		{ " __sched_text_start\n", &shared->scheduler_start },
		{ " __sched_text_end\n", &shared->scheduler_end },
		{ " _etext\n", &shared->kernel_end },
	};
	_cleanup_fclose_ FILE *file = fopen("/proc/kallsyms", "re");
	char line[1024];
	for (size_t found_count = 0;
	     file && found_count < ARRAY_SIZE(symbols) && fgets(line, sizeof(line), file);) {
		for (size_t i = 0; i < ARRAY_SIZE(symbols); i++) {
			if (has_suffix(line, symbols[i].suffix)) {
				*symbols[i].address = strtoull(line, NULL, 16);
				found_count++;
			}
		}
	}
}
