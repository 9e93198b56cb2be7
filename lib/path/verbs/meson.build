if verbs_found
  sources += files('connect.c', 'device.c', 'pin.c', 'stream.c', 'work.c')
else
  sources += files('absent.c')
endif
