// Spends CPU time in dynamically loaded kernel code, and sets its thread name to that code's name,
// so that each sample identifies its expected frames.
//
//	kernel_code bpf COUNT MS	loads, runs and unloads COUNT programs sequentially
//	kernel_code hash ALGORITHM MS	hashes in the module of that name
#include <err.h>
#include <linux/bpf.h>
#include <linux/if_alg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "spin.h"

#define INSTRUCTIONS 2000

static char data[1 << 16];

static void run_program(long number, long ms)
{
	static struct bpf_insn code[INSTRUCTIONS] = { { BPF_ALU64 | BPF_MOV | BPF_K, .imm = 3 } };
	for (int i = 1; i < INSTRUCTIONS - 1; i++)
		code[i] = (struct bpf_insn){ BPF_ALU64 | BPF_MUL | BPF_X };
	code[INSTRUCTIONS - 1] = (struct bpf_insn){ BPF_JMP | BPF_EXIT };

	union bpf_attr load = { .prog_type = BPF_PROG_TYPE_SOCKET_FILTER,
				.insn_cnt = INSTRUCTIONS,
				.insns = (uintptr_t)code,
				.license = (uintptr_t)"MIT" };
	snprintf(load.prog_name, sizeof(load.prog_name), "prog%hu", (unsigned short)number);
	int fd = (int)syscall(SYS_bpf, BPF_PROG_LOAD, &load, sizeof(load));
	if (fd < 0)
		err(1, "load");

	prctl(PR_SET_NAME, load.prog_name);
	FOR_CPU_MS(ms)
	{
		union bpf_attr run = { .test = { .prog_fd = fd,
						 .data_size_in = 64,
						 .data_in = (uintptr_t)data,
						 .repeat = 1000 } };
		if (syscall(SYS_bpf, BPF_PROG_TEST_RUN, &run, sizeof(run)) < 0)
			err(1, "run");
	}
	close(fd);
}

static void hash(const char *algorithm, long ms)
{
	struct sockaddr_alg address = { .salg_family = AF_ALG, .salg_type = "hash" };
	snprintf((char *)address.salg_name, sizeof(address.salg_name), "%s", algorithm);
	int fd = socket(AF_ALG, SOCK_SEQPACKET, 0);
	if (fd < 0 || bind(fd, (struct sockaddr *)&address, sizeof(address)) < 0)
		err(1, "%s", algorithm);
	fd = accept(fd, NULL, NULL);

	prctl(PR_SET_NAME, algorithm);
	FOR_CPU_MS(ms)
	if (write(fd, data, sizeof(data)) < 0)
		err(1, "write");
}

int main(int argc, char **argv)
{
	long ms = strtol(argv[3], NULL, 10);
	if (strcmp(argv[1], "hash") == 0)
		hash(argv[2], ms);
	else
		for (long i = 0; i < strtol(argv[2], NULL, 10); i++)
			run_program(i, ms);
	return 0;
}
