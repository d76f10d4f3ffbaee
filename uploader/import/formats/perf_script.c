// The text of `perf script`. Each sample has a header, then a frame on each line, leaf first:
//
//	COMM [PID/]TID [[CPU]] SECONDS: [PERIOD] [EVENT:] [tracepoint fields, or the only frame]
//		ADDRESS SYMBOL[+0xOFFSET] (FILE)
#include <ctype.h>
#include <inttypes.h>

#include "common/log.h"
#include "uploader/codec/reader_helpers.h"
#include "uploader/import/formats/readers.h"
#include "uploader/profile/sample_types.h"

#define DIGITS "0123456789"
#define BLANKS " \t"
#define INLINED_FILE "inlined"
#define UNKNOWN "[unknown]"

struct slice {
	const char *start;
	size_t size;
};

struct header {
	struct slice comm, event;
	uint32_t pid, tid;
	uint64_t time_ns, period; // `period` is 0 if it is not printed
	const char *remainder;
};

struct frame {
	uint64_t address;
	struct slice symbol, file;
};

struct reader {
	struct profile *p;
	const struct foreign_file *file;
	struct header header; // of the current sample
	VEC(uint32_t) stack;  // locations, leaf first
	size_t frame_count;   // inlined ones included
	enum truncation truncation;

	// The inlined functions at `inlined_address`, until the frame that contains them follows.
	VEC(struct line) inlined;
	uint64_t inlined_address;

	// Lines that are a location on their own. Nearly all lines of a large file are repeats.
	struct interner frame_lines;
	VEC(uint32_t) line_locations; // by the IDs of `frame_lines`
};

static void reader_deinit(struct reader *r)
{
	vec_deinit(&r->stack);
	vec_deinit(&r->inlined);
	interner_deinit(&r->frame_lines);
	vec_deinit(&r->line_locations);
}

static bool slice_equals(struct slice s, const char *text)
{
	return s.size == strlen(text) && strncasecmp(s.start, text, s.size) == 0;
}

static struct slice trim_blanks(const char *start, const char *end)
{
	while (start < end && isblank((unsigned char)*start))
		start++;
	while (end > start && isblank((unsigned char)end[-1]))
		end--;
	return (struct slice){ start, end - start };
}

// Removes the last word from `text`, and returns it.
static struct slice pop_word(struct slice *text)
{
	const char *end = text->start + text->size, *start = end;
	while (start > text->start && !isblank((unsigned char)start[-1]))
		start--;
	*text = trim_blanks(text->start, start);
	return (struct slice){ start, end - start };
}

// Returns the first word of `line` that has the form "12.345:", or NULL.
static const char *find_timestamp(const char *line)
{
	for (const char *word = line; *(word += strspn(word, BLANKS));
	     word += strcspn(word, BLANKS)) {
		const char *point = word + strspn(word, DIGITS);
		if (point > word && *point == '.' && point[1 + strspn(point + 1, DIGITS)] == ':')
			return word;
	}
	return NULL;
}

// Returns the text after the timestamp.
static const char *parse_timestamp(const char *text, uint64_t *ret_ns)
{
	char *digit;
	*ret_ns = strtoull(text, &digit, 10) * NS_PER_S;
	for (uint64_t scale = NS_PER_S / 10; *++digit != ':'; scale /= 10)
		*ret_ns += scale * (*digit - '0');
	return digit + 1;
}

// `text` is what precedes the timestamp. perf prints an unknown ID as -1.
static bool parse_task(struct slice text, struct header *h)
{
	struct slice ids = pop_word(&text);
	if (ids.size && ids.start[0] == '[')
		ids = pop_word(&text);
	if (!ids.size || strspn(ids.start, DIGITS "/-") != ids.size)
		return false;
	const char *slash = memchr(ids.start, '/', ids.size);
	h->pid = slash ? narrow_to_u32(strtoll(ids.start, NULL, 10)) : 0;
	h->tid = narrow_to_u32(strtoll(slash ? slash + 1 : ids.start, NULL, 10));
	h->comm = text;
	return true;
}

static bool parse_header(const char *line, struct header *ret)
{
	const char *text = find_timestamp(line);
	struct header h = { .event = { "" } };
	if (!text || !parse_task(trim_blanks(line, text), &h))
		return false;
	text = parse_timestamp(text, &h.time_ns);
	text += strspn(text, BLANKS);
	size_t size = strcspn(text, BLANKS);
	if (size && strspn(text, DIGITS) == size) {
		h.period = strtoull(text, NULL, 10);
		text += size + strspn(text + size, BLANKS);
		size = strcspn(text, BLANKS);
	}
	if (size && text[size - 1] == ':') {
		h.event = (struct slice){ text, size - 1 };
		text += size;
	}
	h.remainder = text + strspn(text, BLANKS);
	*ret = h;
	return true;
}

bool perf_script_recognize(const char *line)
{
	return parse_header(line, &(struct header){});
}

// Returns the '(' that matches the ')' at the end of `text`, or NULL. Both a symbol and a path may
// contain parentheses.
static const char *find_final_group(struct slice text)
{
	size_t depth = 0;
	for (size_t i = text.size; i-- && text.start[text.size - 1] == ')';) {
		depth += (text.start[i] == ')') - (text.start[i] == '(');
		if (!depth)
			return !i || isblank((unsigned char)text.start[i - 1]) ? text.start + i
									       : NULL;
	}
	return NULL;
}

static bool parse_frame(const char *line, struct frame *ret)
{
	char *text;
	line += strspn(line, BLANKS);
	*ret = (struct frame){ strtoull(line, &text, 16), .file = { "" } };
	if (!isxdigit((unsigned char)*line) || (*text && !isblank((unsigned char)*text)))
		return false;
	const char *end = text + strlen(text), *group = find_final_group(trim_blanks(text, end));
	if (group)
		ret->file = (struct slice){ group + 1, end - group - 2 };
	ret->symbol = trim_blanks(text, group ?: end);

	const char *plus = memrchr(ret->symbol.start, '+', ret->symbol.size);
	if (plus && strncasecmp(plus, "+0x", 3) == 0)
		ret->symbol.size = plus - ret->symbol.start;
	if (slice_equals(ret->symbol, UNKNOWN))
		ret->symbol.size = 0;
	if (slice_equals(ret->file, UNKNOWN))
		ret->file.size = 0;
	return true;
}

// perf prints the address of a frame relative to its file or not, by release, so these locations
// are never symbolized again.
static void push_location(struct reader *r, uint64_t address, struct slice file)
{
	struct mapping mapping = { .path = profile_add_bytes(r->p, file.start, file.size),
				   .space = file.size ? ADDRESS_OFFSET : 0 };
	bool is_kernel =
		address >> 63 || skip_prefix(profile_get_string(r->p, mapping.path), "[kernel");
	uint32_t location = profile_add_location(r->p, profile_add_mapping(r->p, &mapping), address,
						 is_kernel ? FRAME_KERNEL : FRAME_NATIVE,
						 r->inlined.items, r->inlined.count);
	r->p->failed |= vec_push(&r->stack, location) < 0;
	r->inlined.count = 0;
}

static void flush_inlined_functions(struct reader *r)
{
	if (r->inlined.count)
		push_location(r, r->inlined_address, (struct slice){ "" });
}

static void add_frame(struct reader *r, const struct frame *frame)
{
	if (frame->address != r->inlined_address)
		flush_inlined_functions(r);
	struct function function = { profile_add_bytes(r->p, frame->symbol.start,
						       frame->symbol.size) };
	r->truncation = parse_truncation_marker(profile_get_string(r->p, function.name));
	if (r->truncation)
		return;
	if (function.name)
		r->p->failed |=
			vec_push(&r->inlined,
				 (struct line){ profile_add_function(r->p, &function) }) < 0;
	r->inlined_address = frame->address;
	if (!slice_equals(frame->file, INLINED_FILE))
		push_location(r, frame->address, frame->file);
}

// Returns whether `line` is a frame.
static bool add_frame_line(struct reader *r, const char *line)
{
	size_t size = strlen(line), old_depth = r->stack.count;
	bool is_cacheable = !r->inlined.count;
	uint32_t id;
	if (is_cacheable && interner_find(&r->frame_lines, line, size, &id)) {
		r->truncation = TRUNCATED_NOT;
		r->p->failed |= vec_push(&r->stack, r->line_locations.items[id]) < 0;
		return true;
	}
	struct frame frame;
	if (!parse_frame(line, &frame) ||
	    !(isblank((unsigned char)line[0]) || has_suffix(line, ")")))
		return false;
	add_frame(r, &frame);
	if (is_cacheable && r->stack.count > old_depth)
		r->p->failed |= interner_add(&r->frame_lines, line, size, &id) < 0 ||
				vec_push(&r->line_locations, r->stack.items[old_depth]) < 0;
	return true;
}

// Returns the kind of sample that `event` measures, or SAMPLE_KIND_COUNT.
static enum sample_kind classify_event(struct slice event)
{
	event.size = MIN(event.size, strcspn(event.start, ":/")); // modifiers, as in cpu-clock:pppH
	if (!event.size || slice_equals(event, "cpu-clock") || slice_equals(event, "task-clock"))
		return SAMPLE_CPU;
	if (slice_equals(event, "offcpu-time"))
		return SAMPLE_OFF_CPU;
	return slice_equals(event, sample_kind_name(SAMPLE_PROBE)) ? SAMPLE_PROBE
								   : SAMPLE_KIND_COUNT;
}

static int set_sample_value(struct reader *r, struct sample *sample)
{
	const struct header *h = &r->header;
	sample->kind = classify_event(h->event);
	sample->count = sample->kind == SAMPLE_PROBE ? h->period ?: 1 : 1;
	sample->value = sample->kind == SAMPLE_PROBE || !h->event.size ? 0 : h->period;
	if (sample->kind == SAMPLE_CPU)
		r->p->period_ns = r->p->period_ns ?: sample->value;
	if (sample->kind < SAMPLE_KIND_COUNT)
		return 0;

	string_id name = profile_add_bytes(r->p, h->event.start, h->event.size);
	int type = profile_import_sample_type(r->p, name, 0, r->file->path);
	if (type < 0)
		return type;
	r->p->default_sample_type = r->p->default_sample_type ?: name;
	sample_set_imported_value(r->p, sample, type, h->period ?: 1);
	return 0;
}

static int finish_sample(struct reader *r)
{
	const struct header *h = &r->header;
	if (skip_prefix(h->event.size ? h->event.start : h->remainder, "PERF_RECORD_"))
		return 0;
	// A tracepoint's fields can also start with a hex digit, but do not end in a file.
	struct frame frame;
	if (!r->stack.count && !r->inlined.count && parse_frame(h->remainder, &frame) &&
	    has_suffix(h->remainder, ")"))
		add_frame(r, &frame);
	flush_inlined_functions(r);

	string_id comm = profile_add_bytes(r->p, h->comm.start, h->comm.size);
	struct sample sample = {
		.process =
			profile_add_process(r->p, &(struct process){ .pid = h->pid, .name = comm }),
		.tid = h->tid,
		.thread_name = comm,
		.truncated = r->truncation,
	};
	for (size_t i = r->stack.count; i--;)
		sample.stack = profile_add_stack(r->p, sample.stack, r->stack.items[i]);
	int error = set_sample_value(r, &sample);
	if (error == 0)
		add_timed_sample(r->p, r->file, &sample, h->time_ns);
	return error;
}

int perf_script_read(struct profile *p, const struct foreign_file *file, struct line_reader *lines,
		     char *line)
{
	_cleanup_(reader_deinit) struct reader r = { p, file };
	parse_header(line, &r.header);
	while (!p->failed && (line = line_reader_next(lines))) {
		struct header next;
		if (line[0] != '\t' && parse_header(line, &next)) {
			int error = finish_sample(&r);
			if (error < 0)
				return error;
			r.header = next;
			r.frame_count = r.stack.count = r.inlined.count = r.truncation = 0;
		} else if (add_frame_line(&r, line)) {
			if (check_stack_depth(file, ++r.frame_count) < 0)
				return -EBADMSG;
		} else if (!isblank((unsigned char)line[0])) { // -F srcline indents its lines
			log_error(
				"%s, line %zu: expected a sample or a frame of `perf script`; run it with its default fields and -F +pid",
				file->path, lines->line_number);
			return -EBADMSG;
		}
	}
	return finish_sample(&r);
}
