failures_dep = declare_dependency(
  link_with: static_library('failures', 'machine.c', 'traffic.c', dependencies: bare_harness_dep),
  dependencies: [harness_dep, cc.find_library('dl')],
)

# 'guest' changes the whole machine, so it runs only inside tools/rxe-vm, and alone: others would use its devices.
failure_programs = {
  'closing': every_path,
  'containers': ['shm', 'tcp'],
  'descriptors': every_path,
  'guest': ['verbs'],
  'networks': ['tcp'],
  'origins': every_path,
  'owners': every_path,
  'process': every_path,
}
foreach name, paths : failure_programs
  program = executable(name, name + '.c', dependencies: failures_dep)
  harness_programs += {'name': 'failures-' + name, 'program': program, 'paths': paths, 'serial': name == 'guest'}
endforeach
