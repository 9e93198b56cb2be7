sources += files(
  'address.c',
  'copy.c',
  'counters.c',
  'descriptor.c',
  'error.c',
  'handle.c',
  'interfaces.c',
  'options.c',
  'tile.c',
  'wire.c',
)
