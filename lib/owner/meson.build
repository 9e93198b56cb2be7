sources += files(
  'inbox.c',
  'kinds.c',
  'overlap.c',
  'owner.c',
  'region.c',
  'serve.c',
  'session.c',
)
