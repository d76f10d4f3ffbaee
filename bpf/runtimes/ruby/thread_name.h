// Reads Thread#name, of which CRuby passes only the first 15 bytes to the kernel. Its offset in
// rb_thread_t differs between builds, so it is the member that is a String with that prefix.
#pragma once

#include "bpf/runtimes/common/thread_names.h"
#include "bpf/runtimes/ruby/objects.h"

#define RUBY_CONTEXT_THREAD_OFFSET 48 // thread_ptr, in rb_execution_context_t
#define RUBY_THREAD_WORDS 80

DEFINE_THREAD_NAME_CACHE(ruby_thread_names)

static long ruby_thread_member_callback(__u32 index, struct walk **context)
{
	struct walk *w = *context;
	__u64 prefix, address = user_read_word(w->ruby.thread_member += 8);
	struct task_struct *task = get_sampled_task();
	bpf_probe_read_kernel(&prefix, sizeof(prefix), task->comm);
	struct ruby_string s = address ? ruby_read_string(w, address) : (struct ruby_string){};
	return s.size >= COMM_BYTES - 1 && user_read_word(s.data) == prefix;
}

static __always_inline int ruby_send_thread_name(struct walk *w, struct thread_name_entry *slot)
{
	struct thread_name name = {};
	struct walk *context = w;
	w->ruby.thread_member = user_read_word(w->ruby.context + RUBY_CONTEXT_THREAD_OFFSET);
	if (thread_comm_may_be_truncated() &&
	    bpf_loop(RUBY_THREAD_WORDS, ruby_thread_member_callback, &context, 0) <
		    RUBY_THREAD_WORDS) {
		struct ruby_string s = ruby_read_string(w, user_read_word(w->ruby.thread_member));
		name = (struct thread_name){ w->ruby.thread_member, s.data, s.size,
					     THREAD_NAME_BYTES, true };
	}
	return thread_name_send(w, slot, &name);
}

static __always_inline void ruby_update_thread_name(struct walk *w)
{
	struct thread_name_entry *slot = ruby_thread_names_at(w->record.thread);
	if (thread_name_is_stale(w, slot))
		ruby_send_thread_name(w, slot);
}
