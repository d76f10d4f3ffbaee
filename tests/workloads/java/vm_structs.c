// Minimal VMStructs tables of a HotSpot VM whose major version is VERSION.
#include <stdint.h>

#ifndef VERSION
#define VERSION 0
#endif

static int version = VERSION;

static struct {
	const char *type, *field, *field_type;
	int32_t is_static;
	uint64_t offset;
	void *address;
} fields[2] = { { "Abstract_VM_Version", "_vm_major_version", "int", 1, 0, &version } };

static struct {
	const char *type, *parent;
	int32_t is_oop, is_integer, is_unsigned;
	uint64_t size;
} types[2] = { { "HeapBlock", .size = 16 } };

void *gHotSpotVMStructs = fields, *gHotSpotVMTypes = types;

// Read-only data after the strings, as in a real libjvm.so.
const char padding[64] = "";

int get_vm_version(void)
{
	return version;
}
