// Finds the VM's object for the sampled thread, and reads Java objects and the thread's name.
#pragma once

#include "bpf/arch/cpu.h"
#include "bpf/runtimes/common/thread_names.h"
#include "bpf/runtimes/hotspot/vm.h"

#define HOTSPOT_THREAD_CACHE_ENTRIES 2048
#define HOTSPOT_NAME_RETRY_NS 10000000
#define HOTSPOT_STALE_REFERENCE 1 // an unreadable address
#define HOTSPOT_Z_REMAPPED_SHIFT \
	12 // four color bits, of which the set one determines the address's shift

// The address of a thread's Thread. An entry has no key, because hotspot_is_own_thread() validates
// it.
DEFINE_CACHE(hotspot_thread_cache, __u64, HOTSPOT_THREAD_CACHE_ENTRIES)
DEFINE_THREAD_NAME_CACHE(hotspot_thread_names)

// Returns whether `thread` is a Thread whose stack is the sampled thread's.
static __always_inline bool hotspot_is_own_thread(const struct walk *w, __u64 thread)
{
	struct {
		__u64 end, size;
	} stack;
	return thread && thread % 8 == 0 &&
	       !user_read(&stack, sizeof(stack),
			  (void *)(thread + w->hotspot.vm.vmstruct_fields[HS_STACK_BASE])) &&
	       stack.size >> 32 == 0 && stack.size % PAGE_BYTES_MIN == 0 &&
	       stack.end - cpu_read_stack_pointer(w->user_regs) < stack.size;
}

static long hotspot_thread_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 word = 0;
	stack_read(&w->stack, w->hotspot.thread_pointer + 8ULL * index, &word);
	w->hotspot.thread = hotspot_is_own_thread(w, word) ? word : 0;
	return w->hotspot.thread != 0;
}

// Returns the address of the sampled thread's Thread, or 0. The VM stores it under a pthread key.
BPF_GLOBAL_FUNC __u64 hotspot_thread_find(struct walk *w)
{
	__u64 *cached = w ? hotspot_thread_cache_at(w->record.thread) : NULL;
	if (!cached)
		return 0;
	__u64 thread = READ_ONCE(*cached);
	if (hotspot_is_own_thread(w, thread))
		return thread;
	struct walk *context = w;
	w->hotspot.thread_pointer = cpu_get_thread_pointer() - PTHREAD_DISTANCE_MAX;
	bpf_loop(PTHREAD_KEYS_SEARCH_WORDS, hotspot_thread_callback, &context, 0);
	return *cached = w->hotspot.thread;
}

// ---- Java objects

// Returns the address of the object that the uncompressed reference `oop` refers to.
static __always_inline __u64 hotspot_remove_color(struct walk *w, __u64 oop)
{
	if (!hotspot_read_variable(w, __u64, HS_Z_BAD_MASK))
		return oop;
	__u64 color = oop >> HOTSPOT_Z_REMAPPED_SHIFT & 15;
	if (oop >> HOTSPOT_Z_REMAPPED_SHIFT < 16) // null
		return 0;
	return oop >> (HOTSPOT_Z_REMAPPED_SHIFT + (color >= 8 ? 4 : color >= 4 ? 3 : color));
}

// Returns the object that the reference field at `address` refers to, or 0. With ZGC, a reference
// can be to an object's former address. Such a reference is followed only if `allows_stale`.
static __always_inline __u64 hotspot_read_reference(struct walk *w, __u64 address, int allows_stale)
{
	if (hotspot_read_variable(w, __u8, HS_COMPRESSED_OOPS)) {
		__u64 narrow = hotspot_read(__u32, address);
		return narrow ? hotspot_read_variable(w, __u64, HS_OOP_BASE) +
					(narrow
					 << hotspot_read_variable(w, __u32, HS_OOP_SHIFT) % 32)
			      : 0;
	}
	__u64 oop = user_read_word(address), object = hotspot_remove_color(w, oop);
	__u64 bad_mask = hotspot_read_variable(w, __u64, HS_Z_BAD_MASK) |
			 hotspot_read_variable(w, __u64, HS_X_BAD_MASK);
	return object && oop & bad_mask && !allows_stale ? HOTSPOT_STALE_REFERENCE : object;
}

// The address of the field of `object` whose offset is in the VM's variable `id`.
#define hotspot_get_field_address(w, object, id) ((object) + hotspot_read_variable(w, __u32, id))

// ---- Thread names

// Sets *ret to the name of the java.lang.Thread of `thread`. Returns false if it has none.
static __always_inline int hotspot_find_java_name(struct walk *w, __u64 thread,
						  struct thread_name *ret)
{
	if (!w->hotspot.vm.symbol_offsets[HS_THREAD_NAME])
		return false;
	__u32 version = w->hotspot.vm.version;
	__u64 object = hotspot_read_field(w, __u64, thread, HS_THREAD_OBJECT);
	object = hotspot_remove_color(w, version > 11 ? user_read_word(object) : object);
	if (user_read_word(hotspot_get_field_address(w, object, HS_THREAD_ADDRESS)) != thread)
		return false;

	__u64 reference = hotspot_get_field_address(w, object, HS_THREAD_NAME);
	__u64 string = hotspot_read_reference(w, reference, true);
	__u64 array = hotspot_read_reference(
		w, hotspot_get_field_address(w, string, HS_STRING_VALUE), true);
	bool is_utf16 = hotspot_read(__u8, hotspot_get_field_address(w, string, HS_STRING_CODER));
	__u64 length = array + (hotspot_read_variable(w, __u8, HS_COMPACT_HEADERS)	? 8
				: hotspot_read_variable(w, __u8, HS_COMPRESSED_CLASSES) ? 12
											: 16);
	// Before JDK 22, an array's elements are aligned to 8 bytes.
	*ret = (struct thread_name){ reference, version < 22 ? (length + 11) & ~7ULL : length + 4,
				     hotspot_read(__u32, length) >> is_utf16,
				     THREAD_NAME_LATIN_1 + is_utf16,
				     hotspot_read_variable(w, __u8, HS_USES_ZGC) };
	return true;
}

BPF_GLOBAL_FUNC int hotspot_send_thread_name(struct walk *w, struct thread_name_entry *slot)
{
	if (!w)
		return 0;
	__u64 thread =
		w->hotspot.initialized || hotspot_init_sample(w) ? hotspot_thread_find(w) : 0;
	struct thread_name name = {};
	// A garbage collector's thread is a NamedThread.
	if (thread && !hotspot_find_java_name(w, thread, &name) && thread_comm_may_be_truncated())
		name = (struct thread_name){
			0, hotspot_read_field(w, __u64, thread, HS_VM_THREAD_NAME), ~0u,
			THREAD_NAME_BYTES, true
		};
	thread_name_send(w, slot, &name);
	// A new thread may not have its Java object yet.
	struct task_struct *task = get_sampled_task();
	if (slot && !name.reference &&
	    w->record.time_boot_ns - BPF_CORE_READ(task, start_boottime) < THREAD_NAME_REFRESH_NS)
		slot->expires_ns = w->record.time_boot_ns + HOTSPOT_NAME_RETRY_NS;
	return 0;
}

static __always_inline void hotspot_end(struct walk *w)
{
	struct thread_name_entry *slot = hotspot_thread_names_at(w->record.thread);
	if (thread_name_is_stale(w, slot))
		hotspot_send_thread_name(w, slot);
}
