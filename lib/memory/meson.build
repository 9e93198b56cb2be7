sources += files(
  'arena.c',
  'gpu.c',
  'pages.c',
  'share.c',
  'slots.c',
  'store.c',
)
sources += files(cuda_found ? 'cuda.c' : 'cuda_absent.c')
