"""Trains a convnet with Lasagne 0.1 or later."""

import lasagne
import numpy as np
import theano
import theano.tensor as T
from lasagne import layers

rng = np.random.RandomState(0)
lasagne.random.set_rng(rng)
labels = rng.randint(2, size=64).astype("int32")
images = lasagne.utils.floatX(rng.normal(scale=0.3, size=(64, 1, 8, 8)))
images[labels == 0, 0, 3, :] += 1
images[labels == 1, 0, :, 3] += 1

x, y = T.tensor4("x"), T.ivector("y")
net = layers.Conv2DLayer(layers.InputLayer((None, 1, 8, 8), x), 4, 3, pad="same")
net = layers.dropout(layers.MaxPool2DLayer(net, 2), 0.2)
net = layers.DenseLayer(net, 2, nonlinearity=lasagne.nonlinearities.softmax)
loss = lasagne.objectives.categorical_crossentropy(layers.get_output(net), y).mean()
updates = lasagne.updates.nesterov_momentum(loss, layers.get_all_params(net, trainable=True), 0.05)
train = theano.function([x, y], loss, updates=updates)
for _ in range(30):
    train(images, labels)
print(
    "convnet",
    T.eq(layers.get_output(net, deterministic=True).argmax(1), y).mean().eval({x: images, y: labels}),
)
