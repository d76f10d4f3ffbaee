// Usage: leak SCENARIO [wait]
//
// Runs one scenario, prints its PID, RssAnon in bytes and page fault count, and exits or, with
// "wait", waits for the end of stdin. Each function that touches memory is named after its fate.
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB (1UL << 20)
#define PART (32 * MIB)

#define DEFINE_TOUCH(name)                                                  \
	__attribute__((noipa)) static void *name(void *memory, size_t size) \
	{                                                                   \
		for (size_t offset = 0; offset < size; offset += 4096)      \
			((volatile char *)memory)[offset] = 1;              \
		return memory;                                              \
	}

DEFINE_TOUCH(leak)
DEFINE_TOUCH(churn)
DEFINE_TOUCH(unmapped)
DEFINE_TOUCH(advised)
DEFINE_TOUCH(shrunk_break)
DEFINE_TOUCH(replaced)
DEFINE_TOUCH(half_unmapped)
DEFINE_TOUCH(moved)
DEFINE_TOUCH(made_inaccessible)
DEFINE_TOUCH(huge)
DEFINE_TOUCH(shared)
DEFINE_TOUCH(inherited)
DEFINE_TOUCH(copied)
DEFINE_TOUCH(before_exec)
DEFINE_TOUCH(in_exited_child)

__attribute__((noipa)) static void read_pages(const volatile char *memory, size_t size)
{
	for (size_t offset = 0; offset < size; offset += 4096)
		(void)memory[offset];
}

static char *map_memory(void *address, size_t size, int flags)
{
	char *memory = mmap(address, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
	if (memory == MAP_FAILED)
		abort();
	return memory;
}

// A huge page could span two adjacent mappings, and belong entirely to one function.
static char *map_private(size_t size)
{
	char *memory = map_memory(NULL, size, MAP_PRIVATE);
	madvise(memory, size, MADV_NOHUGEPAGE);
	return memory;
}

static void leak_beside_churn(void)
{
	for (int i = 0; i < 96; i++) {
		free(churn(malloc(32 * MIB), 32 * MIB));
		for (int j = 0; j < 200 * 16 / 96 + (i < 200 * 16 % 96); j++)
			leak(malloc(MIB / 16), MIB / 16);
	}
}

static void release_in_every_way(void)
{
	munmap(unmapped(map_private(PART), PART), PART);
	madvise(advised(map_private(PART), PART), PART, MADV_DONTNEED);
	shrunk_break(sbrk(PART), PART);
	sbrk(-PART);
	map_memory(replaced(map_private(PART), PART), PART, MAP_PRIVATE | MAP_FIXED);
	munmap(half_unmapped(map_private(2 * PART), 2 * PART), PART);
	mprotect(made_inaccessible(map_private(PART), PART), PART, PROT_NONE);
	char *destination = map_private(PART + MIB) + 5 * 4096;
	mremap(moved(map_private(PART), PART), PART, PART, MREMAP_MAYMOVE | MREMAP_FIXED,
	       destination);
	shared(map_memory(NULL, PART, MAP_SHARED), PART);
	read_pages(map_private(PART), PART); // maps only the zero page

	char *memory = map_private(PART + 2 * MIB);
	memory += -(size_t)memory % (2 * MIB);
	madvise(memory, PART, MADV_HUGEPAGE);
	huge(memory, PART);
	map_memory(NULL, PART, MAP_PRIVATE | MAP_POPULATE); // without page faults
}

static void read_file(void)
{
	FILE *file = tmpfile();
	for (size_t offset = 0; offset < PART; offset += 4096)
		fprintf(file, "%4096d", 0);
	fflush(file);
	read_pages(mmap(NULL, PART, PROT_READ, MAP_PRIVATE, fileno(file), 0), PART);
}

static void print_and_wait(int waits)
{
	char status[4096] = {};
	struct rusage usage;
	if (read(open("/proc/self/status", O_RDONLY), status, sizeof(status) - 1) < 0)
		abort();
	getrusage(RUSAGE_SELF, &usage);
	printf("%d %ld %ld\n", getpid(), 1024 * strtol(strstr(status, "RssAnon:") + 8, NULL, 10),
	       usage.ru_minflt + usage.ru_majflt);
	fflush(stdout);
	while (waits && getchar() != EOF)
		;
}

static void fork_children(int waits)
{
	char *memory = inherited(map_private(2 * PART), 2 * PART);
	if (fork() == 0) {
		in_exited_child(map_private(PART), PART);
		_exit(0);
	}
	wait(NULL);
	if (fork() == 0) {
		copied(memory, PART);
		print_and_wait(waits);
		_exit(0);
	}
	wait(NULL);
}

int main(int argc, char **argv)
{
	int waits = argc > 2;
	if (!strcmp(argv[1], "churn"))
		leak_beside_churn();
	if (!strcmp(argv[1], "release"))
		release_in_every_way();
	if (!strcmp(argv[1], "file"))
		read_file();
	if (!strcmp(argv[1], "fork"))
		fork_children(waits);
	if (!strcmp(argv[1], "leak"))
		leak(map_private(PART), PART);
	if (!strcmp(argv[1], "exec")) {
		before_exec(map_private(PART), PART);
		print_and_wait(0);
		getchar();
		execl(argv[0], argv[0], "leak", "wait", NULL);
	}
	while (!strcmp(argv[1], "oom"))
		leak(map_private(MIB), MIB);
	print_and_wait(waits);
}
