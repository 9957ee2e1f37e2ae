model = dict(type='OwnSegmentor')
