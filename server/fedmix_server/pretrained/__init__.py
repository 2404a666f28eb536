"""Finding a run's pretrained model. Only a coordinator does, so no worker has code for a hub."""
