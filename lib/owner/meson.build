sources += files(
  'inbox.c',
  'kinds.c',
  'region.c',
  'serve.c',
  'session.c',
)
