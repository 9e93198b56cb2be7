sources += files(
  'arena.c',
  'gpu.c',
  'intervals.c',
  'pages.c',
  'share.c',
  'slots.c',
  'store.c',
  'view.c',
)
sources += files(cuda_found ? 'cuda.c' : 'cuda_absent.c')
