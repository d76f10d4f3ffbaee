#include "uploader/report/source/script_mapping.h"

#include <ctype.h>
#include <nettle/base64.h>

#include "common/log.h"
#include "common/text.h"
#include "uploader/report/source/script_index.h"
#include "uploader/report/source/source_map.h"

#define URL_COMMENT "//# sourceMappingURL="

// An entry of the profile's `lines` that is in a script.
struct script_line {
	string_id file;
	uint32_t index;
};

struct script {
	struct profile *profile;
	const struct script_line *lines;
	size_t line_count;

	struct source_text text;
	struct script_index index;
	struct buffer map_path; // the base of the map's relative URLs
	struct source_map map;
};

static void script_deinit(struct script *s)
{
	source_text_deinit(&s->text);
	script_index_deinit(&s->index);
	buffer_deinit(&s->map_path);
	source_map_deinit(&s->map);
}

// Appends the path `url` with its percent-encoded bytes decoded.
static void append_decoded(const char *url, struct buffer *out)
{
	size_t start = out->size;
	buffer_printf(out, "%s", url);
	if (out->failed)
		return;
	percent_decode((char *)out->data + start);
	out->size = start + strlen((char *)out->data + start);
}

// Appends the path of `url` relative to the file `base`. A URL with a scheme other than file:, such
// as webpack:, is appended unchanged.
static void append_resolved_url(const char *base, const char *url, struct buffer *out)
{
	url = skip_prefix(url, "file://") ?: url;
	if (strstr(url, "://")) {
		buffer_printf(out, "%s", url);
		return;
	}
	size_t directory_length = *url == '/' ? 0 : (size_t)(basename(base) - base);
	for (const char *remainder;; url = remainder) {
		if ((remainder = skip_prefix(url, "./")))
			continue;
		remainder = skip_prefix(url, "../");
		if (!remainder || directory_length < 2 || base[directory_length - 2] == '.')
			break;
		const char *slash = memrchr(base, '/', directory_length - 1);
		directory_length = slash ? (size_t)(slash + 1 - base) : 0;
	}
	buffer_append(out, base, directory_length);
	append_decoded(url, out);
}

// Returns the URL of the last line of `text` that is a source map comment, or an empty cursor.
static struct cursor find_map_url(struct cursor text)
{
	struct cursor url = {};
	while (text.left) {
		struct cursor line = source_take_line(&text);
		const uint8_t *prefix = cursor_take(&line, strlen(URL_COMMENT));
		if (prefix && memcmp(prefix, URL_COMMENT, strlen(URL_COMMENT)) == 0)
			url = line;
	}
	while (url.left && isspace(url.pos[url.left - 1]))
		url.left--;
	return url;
}

static int decode_data_url(const char *url, struct buffer *out)
{
	const char *data = strchr(url, ',');
	if (!data++)
		return -EBADMSG;
	size_t length = strlen(data), size;
	if (!memmem(url, data - url, ";base64,", strlen(";base64,"))) {
		append_decoded(data, out);
	} else {
		uint8_t *destination = buffer_reserve(out, BASE64_DECODE_LENGTH(length));
		struct base64_decode_ctx context;
		base64_decode_init(&context);
		if (destination &&
		    !base64_decode_update(&context, &size, destination, length, data))
			return -EBADMSG;
		out->size += destination ? size : 0;
	}
	buffer_printf(out, "%s", "");
	return out->failed ? -ENOMEM : 0;
}

// Reads the map that the script's comment names, or else SCRIPT.map. -ENOENT: there is none.
static int load_map(struct script *s, const char *recorded_path)
{
	struct cursor comment = find_map_url(buffer_cursor(&s->text.bytes));
	_cleanup_(buffer_deinit) struct buffer url = {}, path = {}, json = {};
	if (comment.left)
		buffer_printf(&url, "%.*s", (int)comment.left, comment.pos);
	else
		buffer_printf(&url, "%s.map", basename(recorded_path));
	if (url.failed)
		return -ENOMEM;

	// Sources are named relative to the recorded path, wherever the script is now.
	bool is_inline = skip_prefix((char *)url.data, "data:");
	const char *relative_url = is_inline ? basename(recorded_path) : (char *)url.data;
	append_resolved_url(recorded_path, relative_url, &s->map_path);
	append_resolved_url((char *)s->text.path.data, relative_url, &path);
	if (s->map_path.failed || path.failed)
		return -ENOMEM;
	int r = is_inline ? decode_data_url((char *)url.data, &json)
			  : source_read_path((char *)path.data, &json, &(uint64_t){ 0 });
	return r ?: source_map_parse((char *)json.data, &s->map);
}

// Returns zeros if `f` has no script position, or is not there.
static struct function_columns find_columns(const struct script *s, const struct function *f)
{
	if (!f->script_position)
		return (struct function_columns){};
	return script_index_find_function(&s->index, f->start_line, f->script_position - 1,
					  profile_get_string(s->profile, f->name));
}

// JavaScript has no checksum. Returns whether most named functions start at their recorded position
// or, without one, on a line that contains their name. Returns -ENOMEM on failure.
static int check_function_positions(const struct script *s)
{
	const struct profile *p = s->profile;
	_cleanup_vec_ VEC(struct cursor) lines = {};
	for (struct cursor text = buffer_cursor(&s->text.bytes); text.left;)
		if (vec_push(&lines, source_take_line(&text)) < 0)
			return -ENOMEM;

	ptrdiff_t balance = 0;
	for (size_t i = 0; i < s->line_count; i++) {
		const struct line *line = &p->lines.items[s->lines[i].index];
		const struct function *f = &p->functions.items[line->function];
		if (MAX(line->line, f->start_line) > lines.count)
			return false;
		const char *word = script_get_last_identifier(profile_get_string(p, f->name));
		if (!*word || !f->start_line)
			continue;
		struct cursor text = lines.items[f->start_line - 1];
		// V8 names a constructor after its class.
		bool found = f->script_position ? find_columns(s, f).start
						: memmem(text.pos, text.left, word, strlen(word)) ||
							  memmem(text.pos, text.left, "constructor",
								 strlen("constructor"));
		balance += found ? 1 : -1;
	}
	return balance >= 0;
}

static void map_line(struct script *s, struct line *line)
{
	struct profile *p = s->profile;
	struct function function = p->functions.items[line->function];
	const struct source_map_segment *position =
		source_map_find(&s->map, line->line, line->column);
	struct function_columns columns = find_columns(s, &function);
	const struct source_map_segment *start =
		source_map_find(&s->map, function.start_line, columns.start);
	const char *name = source_map_find_name(&s->map, function.start_line, columns.name);
	const struct source_map_segment *known = position ?: start;
	if (!known)
		return;

	_cleanup_(buffer_deinit) struct buffer path = {};
	append_resolved_url((char *)s->map_path.data, s->map.sources.items[known->source], &path);
	p->failed |= path.failed;
	if (name && *name)
		function.name = function.system_name = profile_add_string(p, name);
	function.file = profile_add_bytes(p, path.data, path.size);
	function.start_line = start && start->source == known->source ? start->line + 1 : 0;
	line->function = profile_add_function(p, &function);
	line->column = position && line->column ? position->column + 1 : 0;
	line->line = position ? position->line + 1 : 0;
}

static const char *describe_map_error(int error)
{
	return error == -EBADMSG   ? "it is not a valid source map of version 3"
	       : error == -ENOTSUP ? "index maps are not supported"
				   : strerror(-error);
}

static int map_script(struct script *s, const struct source_options *options, bool warns)
{
	struct profile *p = s->profile;
	struct call_frame frame = { .file = s->lines->file, .origin = ORIGIN_USER };
	const char *file = profile_get_string(p, frame.file);
	_cleanup_free_ char *path = strdup(skip_prefix(file, "file://") ?: file);
	if (!path || source_read(options, p, &frame, &s->text) < 0)
		return -ENOMEM;
	int r = s->text.problem ? -ENOENT : load_map(s, path) ?: script_index_init(&s->index, buffer_cursor(&s->text.bytes));
	if (r == -ENOENT || r == -ENOMEM)
		return r == -ENOMEM ? r : 0;
	int is_same_version = r < 0 || s->text.may_be_stale ? false : check_function_positions(s);
	if (is_same_version < 0)
		return is_same_version;

	if (warns && r < 0)
		log_warning("cannot use the source map of %s: %s", path, describe_map_error(r));
	else if (warns && !is_same_version)
		log_warning("%s has changed since the recording, so its source map is not used; "
			    "pass the recorded version with --source-dir DIR",
			    (char *)s->text.path.data);
	for (size_t i = 0; is_same_version && i < s->line_count; i++)
		map_line(s, &p->lines.items[s->lines[i].index]);
	return p->failed ? -ENOMEM : 0;
}

static bool may_have_map(const char *file)
{
	return (has_suffix(file, ".js") || has_suffix(file, ".mjs") || has_suffix(file, ".cjs")) &&
	       !strstr(file, "/node_modules/");
}

static int compare_script_lines(const void *left, const void *right)
{
	const struct script_line *a = left, *b = right;
	return COMPARE(a->file, b->file);
}

// Returns whether any function had a script position.
static bool clear_script_positions(struct profile *p)
{
	bool found = false;
	vec_foreach(line, &p->lines) {
		struct function function = p->functions.items[line->function];
		if (!function.script_position)
			continue;
		found = true;
		function.script_position = 0;
		line->function = profile_add_function(p, &function);
	}
	return found;
}

int profile_apply_source_maps(struct profile *p, const struct source_options *options, bool warns)
{
	_cleanup_vec_ VEC(struct script_line) lines = {};
	vec_foreach(l, &p->locations) {
		if (l->type != FRAME_V8JS && l->type != FRAME_UNKNOWN)
			continue;
		for (uint32_t i = l->first_line; i < l->first_line + l->line_count; i++) {
			string_id file = p->functions.items[p->lines.items[i].function].file;
			if (may_have_map(profile_get_string(p, file)) &&
			    vec_push(&lines, (struct script_line){ file, i }) < 0)
				return -ENOMEM;
		}
	}
	vec_sort(&lines, compare_script_lines);
	int r = 0;
	for (size_t first = 0, end = 0; r == 0 && first < lines.count; first = end) {
		while (end < lines.count && lines.items[end].file == lines.items[first].file)
			end++;
		_cleanup_(script_deinit) struct script s = { p, lines.items + first, end - first };
		r = map_script(&s, options, warns);
	}
	bool had_positions = clear_script_positions(p);
	return r ?: p->failed ? -ENOMEM : had_positions;
}
