# Code includes the generated headers as "uploader/codec/schema/NAME.pb-c.h".
protoc = find_program('protoc-c')
protos = ['otlp.proto', 'pprof.proto', 'process_context.proto', 'rpc.proto']

foreach proto : protos
  uploader_generated += custom_target(proto,
    input: proto,
    output: ['@BASENAME@.pb-c.c', '@BASENAME@.pb-c.h'],
    depend_files: protos,
    command: [protoc, '--proto_path=@SOURCE_ROOT@', '--c_out=@BUILD_ROOT@', '@INPUT@'])
endforeach
