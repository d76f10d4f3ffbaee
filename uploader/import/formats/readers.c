#include "uploader/import/formats/readers.h"

#include <ctype.h>

#include "common/log.h"
#include "uploader/codec/stack_limits.h"

struct line_reader line_reader_make(char *text, size_t size)
{
	return (struct line_reader){ text, text + size, memchr(text, '\n', size) ? '\n' : '\r' };
}

// A folded stack may start with '#', as a private method of JavaScript does.
static bool is_blank_or_comment(const char *line)
{
	return !line[0] || (line[0] == '#' && (!line[1] || isspace((unsigned char)line[1])));
}

char *line_reader_next(struct line_reader *reader)
{
	while (reader->next < reader->end) {
		char *line = reader->next;
		char *end = memchr(line, reader->terminator, reader->end - line) ?: reader->end;
		reader->next = end + (end < reader->end);
		reader->line_number++;
		while (end > line && isspace((unsigned char)end[-1]))
			end--;
		*end = 0;
		if (!is_blank_or_comment(line))
			return line;
	}
	return NULL;
}

uint32_t add_named_location(struct profile *p, enum frame_type type, struct function function,
			    uint32_t line)
{
	struct line position = { profile_add_function(p, &function), line };
	return profile_add_location(p, 0, 0, type, &position, position.function != 0);
}

void add_timed_sample(struct profile *p, const struct foreign_file *file, struct sample *sample,
		      uint64_t time_ns)
{
	struct event event = { time_ns, sample->value };
	if (!sample->count || (file->range && !event_clip(&event, sample->kind, file->range)))
		return;
	sample->value = event.value;
	event.sample = profile_add_sample(p, sample);
	// A sample covers the time before its timestamp.
	uint64_t end_ns = MAX(event.time_unix_ns, 1);
	profile_extend_time_range(p, end_ns - MIN(event.value, end_ns - 1), end_ns);
	event.extra_count = MIN(sample->count - 1, UINT32_MAX);
	if (p->keep_events && !sample->sample_type)
		p->failed |= vec_push(&p->events, event) < 0;
}

int check_stack_depth(const struct foreign_file *file, size_t frame_count)
{
	if (frame_count <= STACK_DEPTH_MAX)
		return 0;
	log_error(
		"%s: a stack exceeds the limit of %d frames; remove it, or record with a lower depth",
		file->path, STACK_DEPTH_MAX);
	return -EBADMSG;
}
