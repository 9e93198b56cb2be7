promises = {
  'actions': every_path,
  'cancellation': every_path,
  'crowds': every_path,
  'dead_owners': ['shm'],
  'departures': every_path,
  'doorbells': ['verbs'],
  'effort': every_path,
  'lists': every_path,
  'overlap': every_path,
  'room': every_path,
  'sentences': every_path,
  'waiters': every_path,
  'wakes': every_path,
  'yields': ['shm'],
}
foreach name, paths : promises
  program = executable(name, name + '.c', dependencies: harness_dep)
  harness_programs += {'name': 'promises-' + name, 'program': program, 'paths': paths}
endforeach
