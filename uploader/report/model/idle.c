#include "uploader/report/model/idle.h"

#include "uploader/report/frames/classify_rules.h"
#include "uploader/report/model/filter.h"

// clang-format off
static const char *const IDLE_REASONS[] = {
	"futex", "poll", "sleep", "signal", "child",
	// Go
	"chan receive*", "select*", "IO wait", "semacquire", "sync.Cond.Wait", "sync.WaitGroup.Wait*",
	"coroutine", NULL
};

static const char *const LOCK_FUNCTIONS[] = {
	"*pthread_mutex_*lock*", "*pthread_rwlock_*lock*", "*lll_lock_wait*", "__lock",
	// C++ and Rust
	"absl::*Mutex::*Lock*", "std::sys::*Mutex*::lock*", "std::sys::*RwLock*::*_contended",
	"parking_lot::raw_*::lock*",
	// HotSpot
	"ObjectMonitor::enter*", "ObjectSynchronizer::enter*", "java.util.concurrent.locks.*Lock.lock*",
	"java.util.concurrent.locks.*Lock.tryLock", "java.util.concurrent.locks.StampedLock.acquire*",
	// CPython and Ruby
	"take_gil", "PyEval_RestoreThread", "PyThread_acquire_lock*", "_PyMutex_LockTimed",
	"*Mutex#lock", "rb_mutex_lock",
	// .NET
	"System.Threading.Monitor.*Enter*", "System.Threading.Lock.*Enter*",
	// Go
	"sync.(\\*Mutex).Lock", "sync.(\\*RWMutex).*Lock", "runtime.lock2",
	// PostgreSQL
	"ProcSleep", "LWLockAcquire*", "LockAcquire*", NULL
};

// These wait for work, and may use a lock to do so.
static const char *const CONDITION_FUNCTIONS[] = {
	"*pthread_cond_*wait*", "*$ConditionObject.await*", "java.lang.Object.wait*",
	// Python's threading and concurrent.futures. Before 3.11, a name has no class.
	"Condition.wait", "wait", "Thread.join", "join", "_shutdown", "_worker", NULL
};

// The reason of a wait for a connection is `network`.
static const char *const ACCEPT_FUNCTIONS[] = { "accept", "accept4", "__libc_accept", NULL };
// clang-format on

enum wait_role {
	ROLE_UNKNOWN,
	ROLE_LOCK,
	ROLE_CONDITION,
	ROLE_ACCEPT,
};

static enum wait_role classify_frame(const struct profile *p, const struct call_frame *frame)
{
	const char *name = profile_get_string(p, frame->short_name);
	if (pattern_list_matches(LOCK_FUNCTIONS, name))
		return ROLE_LOCK;
	if (frame->origin > ORIGIN_RUNTIME || frame->location_type == FRAME_KERNEL)
		return ROLE_UNKNOWN;
	return pattern_list_matches(CONDITION_FUNCTIONS, name) ? ROLE_CONDITION
	       : pattern_list_matches(ACCEPT_FUNCTIONS, name)  ? ROLE_ACCEPT
							       : ROLE_UNKNOWN;
}

// Returns the role of each node, or NULL: that of the outermost frame that has one, among the
// frames that the program's own managed code calls.
static uint8_t *classify_nodes(const struct profile *p, const struct call_tree *tree)
{
	_cleanup_free_ uint8_t *frame_roles = calloc(tree->frames.count, 1);
	uint8_t *roles = frame_roles ? calloc(tree->nodes.count, 1) : NULL;
	for (size_t i = 1; roles && i < tree->frames.count; i++)
		frame_roles[i] = classify_frame(p, &tree->frames.items[i]);
	for (size_t i = 1; roles && i < tree->nodes.count; i++) {
		const struct call_node *node = &tree->nodes.items[i];
		const struct call_frame *frame = &tree->frames.items[node->frame];
		bool is_program = frame_type_is_managed(frame->location_type) &&
				  frame->origin > ORIGIN_RUNTIME;
		roles[i] = is_program ? ROLE_UNKNOWN : roles[node->parent] ?: frame_roles[node->frame];
	}
	return roles;
}

static bool is_idle(const struct profile *p, const struct sample *sample, enum wait_role role)
{
	const char *reason =
		profile_get_string(p, profile_find_label(p, sample->labels, LABEL_WAIT_REASON));
	if (role == ROLE_ACCEPT && streq(reason, "network"))
		return true;
	return role != ROLE_LOCK && *reason && pattern_list_matches(IDLE_REASONS, reason);
}

int filter_remove_idle_waits(struct report *r)
{
	struct profile *p = r->profile;
	struct call_tree_options options = { .detail = DETAIL_SOURCE,
					     .transform.all_frames = true };
	_cleanup_(call_tree_deinit) struct call_tree tree = {};
	if (call_tree_build(p, &options, &tree) < 0)
		return -ENOMEM;
	_cleanup_free_ uint8_t *roles = classify_nodes(p, &tree);
	_cleanup_free_ bool *selected = calloc(p->samples.count + 1, sizeof(bool));
	if (!roles || !selected)
		return -ENOMEM;
	for (size_t i = 0; i < p->samples.count; i++)
		selected[i] = !is_idle(p, &p->samples.items[i], roles[tree.leaves[i]]);
	return filter_retain_samples(r, selected);
}
