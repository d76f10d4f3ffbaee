// Helpers for json-c.
#pragma once

#include <json-c/json.h>

#include "common/base.h"

DEFINE_CLEANUP(struct json_object *, json_object_put)

// Returns NULL unless `object` has the member `key` of the given type.
static inline struct json_object *json_get_member(struct json_object *object, const char *key,
						  enum json_type type)
{
	struct json_object *member = json_object_object_get(object, key);
	return json_object_is_type(member, type) ? member : NULL;
}
