"""Saves a Lasagne convnet, and records its results at two sizes."""

import lasagne
import numpy as np
import theano
import theano.tensor as T
from lasagne import layers

import graphc.onnx

rng = np.random.RandomState(0)
lasagne.random.set_rng(rng)
x = T.tensor4("images")
net = layers.Conv2DLayer(layers.InputLayer((None, 3, None, None), x), 4, 3, pad="same", name="first")
net = layers.MaxPool2DLayer(net, 3, 2, ignore_border=False)
net = layers.Conv2DLayer(layers.dropout(net), 6, 3, nonlinearity=lasagne.nonlinearities.leaky_rectify)
net = layers.DenseLayer(layers.GlobalPoolLayer(net), 5, nonlinearity=lasagne.nonlinearities.softmax)

predict = theano.function([x], layers.get_output(net, deterministic=True))
graphc.onnx.save(predict, "model.onnx")
for number, shape in enumerate([(2, 3, 12, 12), (3, 3, 9, 16)]):
    images = lasagne.utils.floatX(rng.normal(size=shape))
    np.savez(f"call{number}.npz", x=images, y=predict(images))
