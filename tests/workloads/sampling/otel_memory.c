// With -DLIBRARY, an allocator that fires OpenTelemetry's otel_memory probes for every 16th object.
// Otherwise a program that loads it and runs the commands on standard input. An empty line ends
// each reply.
#define _SDT_HAS_SEMAPHORES 1

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sdt.h>

#include "../spin.h"

#define SAMPLING_PERIOD 16

#ifdef LIBRARY
__attribute__((section(".probes"),
	       visibility("hidden"))) volatile unsigned short otel_memory_alloc_semaphore,
	otel_memory_free_semaphore;

// The byte before an object is set if it was sampled.
FRAME void *sampled_allocate(size_t size)
{
	static unsigned count;
	char *object = (char *)malloc(size + 1) + 1;
	object[-1] = otel_memory_alloc_semaphore && count++ % SAMPLING_PERIOD == 0;
	if (object[-1])
		STAP_PROBE3(otel_memory, alloc, object, size, size * SAMPLING_PERIOD);
	return object;
}

FRAME void sampled_free(char *object)
{
	if (object[-1])
		STAP_PROBE1(otel_memory, free, object);
	free(object - 1);
}
#else
#define OBJECT_COUNT 1600

static void *(*sampled_allocate)(size_t size);
static void (*sampled_free)(void *object);
static void *objects[OBJECT_COUNT];

FRAME static void retain_objects(void)
{
	for (int i = 0; i < OBJECT_COUNT; i++)
		objects[i] = sampled_allocate(10000);
	for (int i = 0; i < OBJECT_COUNT / 4; i++)
		sampled_free(objects[i]);
}

FRAME static void churn_objects(void)
{
	for (int i = 0; i < 2 * OBJECT_COUNT; i++)
		sampled_free(sampled_allocate(20000));
}

int main(int argc, char **argv)
{
	for (char line[32]; fgets(line, sizeof(line), stdin); puts(""), fflush(stdout)) {
		if (strcmp(line, "spin\n") == 0) {
			burn(50);
		} else if (strcmp(line, "load\n") == 0) {
			void *library = dlopen(argv[1], RTLD_NOW);
			sampled_allocate = dlsym(library, "sampled_allocate");
			sampled_free = dlsym(library, "sampled_free");
		} else if (strcmp(line, "allocate\n") == 0) {
			retain_objects();
			churn_objects();
		}
	}
}
#endif
