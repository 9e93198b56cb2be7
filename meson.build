project(
  'p2prma',
  'c',
  version: '0.2.0',
  license: 'BSD-3-Clause',
  meson_version: '>=1.0',
  # Meson 1.0 knows C23 only by this name.
  default_options: ['c_std=gnu2x', 'warning_level=2', 'buildtype=debugoptimized'],
)

add_project_arguments('-D_GNU_SOURCE', language: 'c')
cc = meson.get_compiler('c')
oldest = {'gcc': '16', 'clang': '22'}.get(cc.get_id(), '0')
if cc.version().version_compare('<' + oldest)
  error(
    'p2prma needs GCC 16 or Clang 22, or later, for C23. This is @0@ @1@.'.format(cc.get_id(), cc.version()),
    'Name a newer one in CC: on Debian, "apt install clang-22" and then CC=clang-22.',
  )
endif
threads_dep = dependency('threads')

# For all but the tests. CI makes them errors.
strict_warnings = cc.get_supported_arguments(
  '-Wshadow',
  '-Wformat=2',
  '-Wmissing-prototypes',
  '-Wstrict-prototypes',
  '-Wundef',
  '-Wvla',
  '-Wwrite-strings',
)

install_headers('include/p2prma.h')
subdir('lib')
subdir('tools')
subdir('perf')
subdir('docs')
subdir('tests')
