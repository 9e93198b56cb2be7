# They count a process's pages and mappings, or limit its address space, all of which a sanitizer would upset.
memory_programs = {
  'allocation': ['shm'],
  'first_write': ['shm', 'tcp'],
  'heap': ['shm'],
  'sharing': ['shm'],
  'views': ['shm'],
}
foreach name, paths : memory_programs
  program = executable(name, name + '.c', 'inspect.c', dependencies: harness_internal_dep)
  harness_programs += {'name': name, 'program': program, 'paths': paths, 'suites': ['no_sanitizer']}
endforeach

foreach name : ['copies', 'intervals']
  test(name, executable(name, name + '.c', dependencies: harness_internal_dep), suite: 'shm', kwargs: harness_test)
endforeach

enclosed = executable('enclosed', 'enclosed.c', dependencies: harness_dep)
harness_programs += {'name': 'enclosed', 'program': enclosed, 'paths': every_path}
