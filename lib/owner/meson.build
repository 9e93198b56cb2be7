sources += files(
  'execute.c',
  'inbox.c',
  'kinds.c',
  'overlap.c',
  'owner.c',
  'region.c',
  'session.c',
)
