// The comment syntax shared by the pprof writer and reader. Labels and comments use OTLP's keys.
#pragma once

#include "uploader/codec/attribute_keys.h"

// A pprof mapping has one build ID and no frame type. The other values are stored in comments of
// the form "#mapping ID KEY=VALUE", which pprof's reports hide because of the leading '#'.
#define PREFIX_MAPPING "#mapping "
