// Publishes a process context and thread contexts, as OpenTelemetry's OTEPs 4719 and 4947 specify.
//
//	otel_context PAYLOAD_FILE memfd|anonymous [LIBRARY]
//
// attach() is that of LIBRARY, or else linked in. Each of two threads burns in first() and
// second(), inside spans, and in outside(). The main thread waits in a span until its input ends.
#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "spin.h"

struct header {
	char signature[8];
	uint32_t version, payload_size;
	volatile uint64_t published_ns;
	void *payload;
};

struct record {
	uint8_t trace_id[16], span_id[8];
	volatile uint8_t valid;
	uint8_t flags;
	uint16_t attribute_bytes;
	char attributes[32];
};

__attribute__((weak)) void attach(void *record);
static void (*set_context)(void *record);

static void publish(const char *path, int use_memfd)
{
	static char payload[8192];
	int fd = use_memfd ? memfd_create("OTEL_CTX", MFD_CLOEXEC) : -1;
	if (use_memfd && ftruncate(fd, sizeof(struct header)) < 0)
		abort();
	struct header *h = mmap(NULL, sizeof(*h), PROT_READ | PROT_WRITE,
				MAP_PRIVATE | (use_memfd ? 0 : MAP_ANONYMOUS), fd, 0);
	madvise(h, sizeof(*h), MADV_DONTFORK);
	*h = (struct header){ "OTEL_CTX", 2, read(open(path, O_RDONLY), payload, sizeof(payload)),
			      0, payload };
	__sync_synchronize();
	h->published_ns = 1;
}

FRAME static void first(void)
{
	burn(10);
}

FRAME static void second(void)
{
	burn(10);
}

FRAME static void outside(void)
{
	burn(5);
}

// Thread n has the trace ID of 16 bytes n, and the span IDs of 8 bytes 0x0a and 0xb0.
static void *serve(void *number)
{
	// Key 0 twice, key 1, a key that was never published, and a truncated entry.
	static const char attributes[] = "\0\3old\0\4/pay\1\3GET\7\1x\1\11cut";
	struct record plain = { .valid = 1 }, full = { .attribute_bytes = sizeof(attributes) - 1 };
	memset(plain.trace_id, (int)(intptr_t)number, 16);
	memset(full.trace_id, (int)(intptr_t)number, 16);
	memset(plain.span_id, 0x0a, 8);
	memset(full.span_id, 0xb0, 8);
	memcpy(full.attributes, attributes, sizeof(attributes));
	for (;;) {
		set_context(&plain);
		first();
		set_context(&full);
		outside();
		full.valid = 1;
		second();
		full.valid = 0;
		set_context(NULL);
		outside();
	}
	return NULL;
}

int main(int argc, char **argv)
{
	set_context = argc > 3 ? dlsym(dlopen(argv[3], RTLD_NOW), "attach") : attach;
	burn(20); // it is sampled before it has published anything

	// The header is preceded by more mappings than one sample searches.
	publish(argv[1], strcmp(argv[2], "memfd") == 0);
	for (int i = 0; i < 1000; i++)
		(void)!mmap(NULL, 1, i % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1,
			    0);

	pthread_t thread;
	for (intptr_t number = 1; number <= 2; number++)
		pthread_create(&thread, NULL, serve, (void *)number);
	set_context(&(struct record){ .trace_id = { 3 }, .span_id = { 3 }, .valid = 1 });
	return (int)read(STDIN_FILENO, &(char){ 0 }, 1);
}
