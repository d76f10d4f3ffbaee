// Labels an allocation sample with the class of its object.
#pragma once

#include "bpf/runtimes/common/labels.h"
#include "bpf/runtimes/hotspot/code_record.h"
#include "format/runtimes/hotspot.h"

#define HOTSPOT_CLASS_BYTES_MAX 255

// `klass` is the address of a Klass. Adds nothing unless the walk has reached Java code, which
// loads the VM's offsets.
BPF_GLOBAL_FUNC int hotspot_add_class_label(struct walk *w, __u64 klass)
{
	const char key[] = HOTSPOT_CLASS_KEY;
	if (!w || !(w->runtimes_entered & RUNTIME_BIT(RUNTIME_JVM)) || !w->hotspot.initialized)
		return 0;
	struct hotspot_symbol name;
	hotspot_symbol_read(w, hotspot_read_field(w, __u64, klass, HS_CLASS_NAME), &name);
	__u64 size = name.size < HOTSPOT_CLASS_BYTES_MAX ? name.size : HOTSPOT_CLASS_BYTES_MAX;
	barrier_var(size);
	size &= HOTSPOT_CLASS_BYTES_MAX;
	char *label = label_reserve(w, 1 + sizeof(key) + HOTSPOT_CLASS_BYTES_MAX + 1);
	if (!label || !size)
		return 0;
	char *value = label + 1 + sizeof(key);
	if (bpf_probe_read_user(value, size, (void *)name.bytes))
		return 0;
	value[size] = 0;

	// The name of a hidden class ends with "+0x" and an address, which must not be spooled.
	__u64 length = 0;
#pragma nounroll
	while (length < HOTSPOT_CLASS_BYTES_MAX && value[length] &&
	       (value[length] != '+' || value[length + 1] != '0'))
		length++;
	value[length] = 0;
	label[0] = length == HOTSPOT_CLASS_BYTES_MAX && name.size > length;
	__builtin_memcpy(label + 1, key, sizeof(key));
	w->record.label_bytes += 1 + sizeof(key) + length + 1;
	return 0;
}
