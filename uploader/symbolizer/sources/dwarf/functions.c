#include "uploader/symbolizer/sources/dwarf/functions.h"

#include "common/sorted.h"

#define REFERENCE_DEPTH_MAX 16

int functions_init(struct functions *f, struct batch *b, struct dwarf_file *file)
{
	*f = (struct functions){ .batch = b, .queues = { { file }, { file->alt } } };
	return vec_push(&f->list, (struct dwarf_function){});
}

void functions_deinit(struct functions *f)
{
	vec_deinit(&f->list);
	interner_deinit(&f->origins);
	vec_deinit(&f->by_origin);
	for (size_t i = 0; i < ARRAY_SIZE(f->queues); i++) {
		vec_deinit(&f->queues[i].current_pass);
		vec_deinit(&f->queues[i].next_pass);
	}
}

static int queue_push(struct reference_queue *q, struct reference reference)
{
	if (reference.offset < q->position)
		return vec_push(&q->next_pass, reference);
	if (vec_push(&q->current_pass, reference) < 0)
		return -ENOMEM;
	struct reference *heap = q->current_pass.items;
	size_t index = q->current_pass.count - 1;
	for (; index && heap[(index - 1) / 2].offset > reference.offset; index = (index - 1) / 2)
		heap[index] = heap[(index - 1) / 2];
	heap[index] = reference;
	return 0;
}

static struct reference queue_pop(struct reference_queue *q)
{
	struct reference *heap = q->current_pass.items, first = heap[0],
			 last = heap[--q->current_pass.count];
	size_t index = 0;
	for (size_t child = 1; child < q->current_pass.count;
	     index = child, child = 2 * index + 1) {
		child += child + 1 < q->current_pass.count &&
			 heap[child + 1].offset < heap[child].offset;
		if (heap[child].offset >= last.offset)
			break;
		heap[index] = heap[child];
	}
	heap[index] = last;
	return first;
}

static int read_name(struct functions *f, struct dwarf_function *function)
{
	size_t size;
	const char *text = section_read_string(take_ptr(&function->name_location.section),
					       function->name_location.offset, &size);
	return text ? batch_add_string(f->batch, text, size, &function->name) : -EBADMSG;
}

// Merges the name and declaration line of `die` into `function`. Earlier DIEs of the reference
// chain take precedence.
static int merge_attributes(struct functions *f, struct dwarf_function *function,
			    const struct unit *u, const struct die *die)
{
	function->start_line = function->start_line ?: die_get_number(die, AT_DECL_LINE);
	enum attribute name_attribute = die->classes[AT_LINKAGE_NAME] ? AT_LINKAGE_NAME : AT_NAME;
	if (!die->classes[name_attribute] || function->has_linkage_name ||
	    (function->has_name && name_attribute == AT_NAME))
		return 0;
	function->has_name = true;
	function->has_linkage_name = name_attribute == AT_LINKAGE_NAME;

	int r = unit_locate_string(u, die_get_value(die, name_attribute), DEBUG_INFO,
				   &function->name_location);
	bool can_defer =
		!u->is_split && (die->classes[name_attribute] == VALUE_ALT_STRING ||
				 function->name_location.section == &u->file->sections[DEBUG_STR]);
	return r < 0 || can_defer || !function->name_location.section ? r : read_name(f, function);
}

// The target of a DIE's reference. `file` is NULL if there is none, or if its file was not found.
struct origin {
	uint64_t offset;
	struct dwarf_file *file;
};

static struct origin get_origin(const struct unit *u, const struct die *die)
{
	struct value v = die_get_value(die, AT_ORIGIN);
	switch (v.class) {
	case VALUE_UNIT_REFERENCE:
		return (struct origin){ u->offset + v.number, u->file };
	case VALUE_REFERENCE:
		return (struct origin){ v.number, u->is_split ? NULL : u->file };
	case VALUE_ALT_REFERENCE:
		return (struct origin){ v.number, u->file->alt };
	}
	return (struct origin){};
}

// Follows the reference chain from `origin` while it stays within the loaded unit `u`, and queues
// the remainder.
static int follow_references(struct functions *f, uint32_t index, const struct unit *u,
			     bool is_loaded, struct origin origin)
{
	struct dwarf_function *function = &f->list.items[index];
	while (origin.file && !(function->has_linkage_name && function->start_line)) {
		if (function->reference_depth++ >= REFERENCE_DEPTH_MAX)
			return -EBADMSG;
		bool is_in_unit = origin.file == u->file && origin.offset >= u->offset &&
				  origin.offset < u->end;
		if (!u->is_split && !(is_in_unit && is_loaded))
			return queue_push(&f->queues[origin.file != f->queues[0].file],
					  (struct reference){ origin.offset, index });
		struct die die;
		int r = die_read(u, origin.offset, &die) ?: merge_attributes(f, function, u, &die);
		if (r < 0)
			return r;
		origin = get_origin(u, &die);
	}
	return 0;
}

int functions_add(struct functions *f, const struct unit *u, bool is_loaded, const struct die *die,
		  uint32_t *ret)
{
	struct origin origin = get_origin(u, die);
	*ret = f->list.count;
	if (origin.file && !die->classes[AT_NAME] && !die->classes[AT_LINKAGE_NAME] &&
	    !die->classes[AT_DECL_LINE]) {
		uint64_t key[] = { origin.offset,
				   u->is_split ? u->dwo_id : (uintptr_t)origin.file };
		uint32_t id;
		int is_new = interner_add(&f->origins, key, sizeof(key), &id);
		if (is_new < 0 || (is_new && vec_push(&f->by_origin, *ret) < 0))
			return -ENOMEM;
		*ret = f->by_origin.items[id];
		if (!is_new)
			return 0;
	}
	return vec_push(&f->list, (struct dwarf_function){})
		       ?: merge_attributes(f, &f->list.items[*ret], u, die)
		       ?: follow_references(f, *ret, u, is_loaded, origin);
}

static int resolve_queued_in_unit(struct functions *f, struct reference_queue *q,
				  const struct unit *u)
{
	if (q->current_pass.count && q->current_pass.items[0].offset < u->end) {
		unit_enter(u);
		// A compressed unit must be decompressed anyway, and seeking backward in it is
		// expensive.
		bool is_loaded = u->file->sections[DEBUG_INFO].stored.compression && unit_load(u);
		do {
			struct reference next = queue_pop(q);
			struct die die;
			q->position = next.offset;
			int r = die_read(u, next.offset, &die)
					?: merge_attributes(f, &f->list.items[next.function], u, &die)
					?: follow_references(f, next.function, u, is_loaded, get_origin(u, &die));
			if (r < 0)
				return r;
		} while (q->current_pass.count && q->current_pass.items[0].offset < u->end);
	}
	q->position = u->end;
	return 0;
}

int functions_resolve_unit(struct functions *f, const struct unit *u)
{
	return resolve_queued_in_unit(f, &f->queues[0], u);
}

// Reads further unit headers if the next queued offset is beyond the known units.
static int resolve_next_unit(struct functions *f, struct reference_queue *q)
{
	struct dwarf_file *file = q->file;
	uint64_t offset = q->current_pass.items[0].offset;
	while (!file->units.count || file->units.items[file->units.count - 1].end <= offset) {
		struct die root;
		int r = dwarf_file_next_unit(file, &root);
		if (r <= 0)
			return r ?: -EBADMSG;
	}
	return resolve_queued_in_unit(
		f, q, &file->units.items[vec_upper_bound(&file->units, offset) - 1]);
}

static int drain_queue(struct functions *f, struct reference_queue *q)
{
	int r = 0;
	while (r == 0 && (q->current_pass.count || q->next_pass.count)) {
		if (!q->current_pass.count) {
			q->position = 0;
			while (r == 0 && q->next_pass.count)
				r = queue_push(q, q->next_pass.items[--q->next_pass.count]);
		}
		r = r ?: resolve_next_unit(f, q);
	}
	return r;
}

static int read_names(struct functions *f, const struct section *section)
{
	_cleanup_vec_ struct references names = {};
	vec_foreach(function, &f->list)
		if (function->name_location.section == section &&
		    vec_push(&names, (struct reference){ function->name_location.offset,
							 function - f->list.items }) < 0)
			return -ENOMEM;
	int r = vec_sort_by_key(&names);
	for (size_t i = 0; r == 0 && i < names.count; i++) {
		struct dwarf_function *function = &f->list.items[names.items[i].function];
		if (i && names.items[i].offset == names.items[i - 1].offset)
			function->name = f->list.items[names.items[i - 1].function].name;
		else
			r = read_name(f, function);
	}
	return r;
}

// The main file refers to the supplementary file, never the reverse, so its queue is drained first.
int functions_finish(struct functions *f)
{
	int r = 0;
	for (size_t i = 0; i < ARRAY_SIZE(f->queues); i++)
		r = r ?: drain_queue(f, &f->queues[i]);
	for (size_t i = 0; i < ARRAY_SIZE(f->queues) && f->queues[i].file; i++)
		r = r ?: read_names(f, &f->queues[i].file->sections[DEBUG_STR]);
	return r;
}
