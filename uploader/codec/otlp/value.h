// Converts OTLP attribute values to profile strings.
#pragma once

#include "uploader/codec/schema/otlp.pb-c.h"
#include "uploader/profile/profile.h"

// Returns 0 for NULL, an array, a map or a string table index.
string_id otlp_value_to_string(struct profile *p, const Otlp__AnyValue *value);
