# So that the commands run from any prefix without LD_LIBRARY_PATH. Distributions want no such path.
command_rpath = get_option('prefix') == '/usr' ? '' : get_option('prefix') / get_option('libdir')

p2prma_command = executable(
  'p2prma',
  files(
    'command/describe.c',
    'command/expose.c',
    'command/handle.c',
    'command/main.c',
    'command/output.c',
    'command/progress.c',
    'command/size.c',
    'command/stream.c',
    'command/transfer.c',
  ),
  c_args: strict_warnings,
  dependencies: p2prma_dep,
  install: true,
  install_rpath: command_rpath,
)

# bash-completion loads the file that has the command's name.
install_data(
  'command/completion.bash',
  rename: 'p2prma',
  install_dir: get_option('datadir') / 'bash-completion' / 'completions',
)

subdir('cmake')
