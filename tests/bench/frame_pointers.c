// frame_pointers OBJECT HZ PID: samples one thread with frame_pointers.bpf.c until it is killed.
#include <bpf/libbpf.h>
#include <linux/perf_event.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(int argc, char **argv)
{
	struct bpf_object *object = argc == 4 ? bpf_object__open(argv[1]) : NULL;
	if (!object || bpf_object__load(object) < 0)
		return 1;
	struct perf_event_attr event = {
		.size = sizeof(event),
		.type = PERF_TYPE_SOFTWARE,
		.config = PERF_COUNT_SW_CPU_CLOCK,
		.sample_period = 1000000000 / strtol(argv[2], NULL, 10),
	};
	int fd = syscall(SYS_perf_event_open, &event, strtol(argv[3], NULL, 10), -1, -1, 0);
	if (!bpf_program__attach_perf_event(bpf_object__next_program(object, NULL), fd))
		return 1;
	return pause();
}
