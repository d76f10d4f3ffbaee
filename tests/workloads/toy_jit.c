// A JIT that copies one function into slots, and describes them in a perf map or a jitdump file.
// The thread name is the expected symbol of the running slot. Prints the address of the first slot.
//
// Usage: toy_jit map|dump STEP...
//	+SLOT:NAME	loads new code into a slot	>SLOT:SLOT	moves code
//	=SLOT:NAME	runs a slot for 60 ms of CPU	~SLOT:NAME	runs it periodically for 3 s
//	!COMMAND	runs a shell command		-		stops flushing the file
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#define SLOT_BYTES 256

extern const char __start_pattern[], __stop_pattern[];
static char *arena;
static FILE *file;
static int is_dump, is_buffered;

__attribute__((section("pattern"), used)) static void call_work(void (*work)(void))
{
	work();
	__asm__ volatile(""); // prevents a tail call
}

static void work(void)
{
	for (volatile int i = 0; i < 100000; i++)
		;
}

static void write_integer(uint64_t value, size_t size)
{
	fwrite(&value, size, 1, file);
}

static void write_record_header(uint32_t kind, uint32_t size)
{
	write_integer(kind, 4);
	write_integer(16 + size, 4);
	write_integer(0, 8);
}

static void write_load_record(uintptr_t code, const char *name)
{
	static int entry_count;
	if (!is_dump) {
		fprintf(file, entry_count++ % 2 ? "0x%016lX 0x%x %s\r\n\n" : "%lx %x %s\n", code,
			SLOT_BYTES, name);
		return;
	}
	write_record_header(
		2, 16 + 3 * (16 + 2)); // JIT_CODE_DEBUG_INFO; the second entry covers the call
	write_integer(code, 8);
	write_integer(3, 8);
	const int offsets[] = { 0, 1, SLOT_BYTES - 1 };
	for (int row = 0; row < 3; row++) {
		write_integer(code + offsets[row], 8);
		write_integer(10 * (row + 1), 8);
		write_integer(row ? 0xff : 's', 2);
	}

	write_record_header(0, 40 + strlen(name) + 1 + SLOT_BYTES);
	const uint64_t fields[] = { getpid(), code, code, SLOT_BYTES, entry_count++ };
	fwrite(fields, sizeof(fields), 1, file);
	fwrite(name, strlen(name) + 1, 1, file);
	fwrite((void *)code, SLOT_BYTES, 1, file);
}

static void write_move_record(uintptr_t from, uintptr_t to)
{
	write_record_header(1, 48);
	const uint64_t fields[] = { getpid(), to, from, to, SLOT_BYTES, 0 };
	fwrite(fields, sizeof(fields), 1, file);
}

static void run_slot(char *code, const char *name, int is_intermittent)
{
	if (!is_buffered)
		fflush(file);
	usleep(30000);
	prctl(PR_SET_NAME, name);
	for (int i = 0; i < (is_intermittent ? 60 : 1); i++) {
		for (clock_t end = clock() + (is_intermittent ? 3000 : 60000); clock() < end;)
			((void (*)(void (*)(void)))code)(work);
		usleep(is_intermittent ? 50000 : 0);
	}
}

int main(int argc, char **argv)
{
	char path[64];
	is_dump = strcmp(argv[1], "dump") == 0;
	snprintf(path, sizeof(path), is_dump ? "/tmp/jit-%d.dump" : "/tmp/perf-%d.map", getpid());
	file = fopen(path, "w+");
	if (is_dump) {
		const uint32_t header[10] = { 0x4a695444, 1, sizeof(header), [5] = getpid() };
		fwrite(header, sizeof(header), 1, file);
		if (mmap(NULL, 1, PROT_EXEC, MAP_PRIVATE, fileno(file), 0) == MAP_FAILED)
			return 1;
	}

	int protection = PROT_READ | PROT_WRITE | PROT_EXEC;
	int sharing = is_dump ? MAP_SHARED : MAP_PRIVATE; // JITs use both
	arena = mmap(NULL, 16 * SLOT_BYTES, protection, sharing | MAP_ANONYMOUS, -1, 0);
	for (int slot = 0; slot < 16; slot++)
		memcpy(arena + slot * SLOT_BYTES, __start_pattern,
		       __stop_pattern - __start_pattern);
	__builtin___clear_cache(arena, arena + 16 * SLOT_BYTES);
	printf("%lu\n", (uintptr_t)arena);

	for (char **step = argv + 2; *step; step++) {
		char *name, *code = arena + SLOT_BYTES * strtol(*step + 1, &name, 10);
		if (**step == '+')
			write_load_record((uintptr_t)code, name + 1);
		else if (**step == '>')
			write_move_record((uintptr_t)code,
					  (uintptr_t)arena +
						  SLOT_BYTES * strtol(name + 1, NULL, 10));
		else if (**step == '-')
			is_buffered = 1;
		else if (**step != '!')
			run_slot(code, name + 1, **step == '~');
		else if (fflush(file) || system(*step + 1)) // NOLINT(cert-env33-c)
			return 1;
	}
	return 0;
}
