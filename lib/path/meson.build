sources += files(
  'listener.c',
  'network.c',
  'path.c',
  'shm/connect.c',
  'shm/stream.c',
  'shm/trial.c',
  'tcp/connect.c',
  'tcp/stream.c',
)
subdir('verbs')
