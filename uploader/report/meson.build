uploader_sources += files(
  'call_tree.c',
  'elide.c',
  'filter.c',
  'folded.c',
  'formats.c',
  'grouping.c',
  'html.c',
  'inputs.c',
  'json_lines.c',
  'report.c',
  'svg.c',
  'timeline.c',
  'top.c',
  'view.c',
)

# The viewer is one file: page.html, with the style and the scripts inserted in its empty elements.
uploader_generated += custom_target('viewer.h',
  input: files(
    'viewer/page.html',
    'viewer/style.css',
    'viewer/data.js',
    'viewer/format.js',
    'viewer/selection.js',
    'viewer/boxes.js',
    'viewer/flame.js',
    'viewer/timeline.js',
    'viewer/table.js',
    'viewer/panels.js',
    'viewer/app.js'),
  output: 'viewer.h',
  capture: true,
  command: [find_program('viewer/embed'), '@INPUT@'])
