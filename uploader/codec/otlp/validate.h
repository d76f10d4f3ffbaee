#pragma once

#include "uploader/codec/schema/otlp.pb-c.h"

// Returns NULL if every index in `request`, which must have a dictionary, is in range and every
// sample has a permitted combination of values and timestamps. Otherwise returns a description of
// the first error.
const char *otlp_validate_request(const Otlp__ExportProfilesServiceRequest *request);
