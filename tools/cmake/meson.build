# What CMake's find_package(p2prma) reads. Building these needs no CMake.
up_to_prefix = []
foreach level : (get_option('libdir') / 'cmake' / 'p2prma').split('/')
  up_to_prefix += '..'
endforeach

foreach name : ['p2prma-config.cmake', 'p2prma-config-version.cmake']
  configure_file(
    input: name + '.in',
    output: name,
    format: 'cmake@',
    configuration: {
      'version': meson.project_version(),
      'up_to_prefix': '/'.join(up_to_prefix),
      'includedir': get_option('includedir'),
      'private_libraries': verbs_found ? 'rdmacm;ibverbs;' : '',
    },
    install_dir: get_option('libdir') / 'cmake' / 'p2prma',
  )
endforeach
