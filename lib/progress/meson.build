sources += files('event.c', 'loop.c', 'service.c', 'wait.c')
