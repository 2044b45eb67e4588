"""Classification on CIFAR-10 and segmentation on CamVid."""
