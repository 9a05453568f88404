"""Saves a Keras model of convolutions and an LSTM, and records its predictions at two sizes."""

import keras
import numpy as np
from keras import backend as K
from keras import layers

import graphc.onnx

rng = np.random.RandomState(0)
K.set_learning_phase(0)
model = keras.Sequential(
    [
        layers.Conv2D(4, 3, padding="same", activation="relu", input_shape=(None, 8, 2)),
        layers.BatchNormalization(),
        layers.ZeroPadding2D(1),
        layers.MaxPooling2D(),
        layers.Dropout(0.2),
        layers.Reshape((-1, 20)),
        layers.LSTM(6),
        layers.Dense(3, activation="softmax"),
    ]
)
model.set_weights([rng.uniform(0.1 if w.ndim == 1 else -0.5, 0.5, w.shape) for w in model.get_weights()])

graphc.onnx.save(K.function(model.inputs, model.outputs).function, "model.onnx")
for number, shape in enumerate([(2, 8, 8, 2), (3, 13, 8, 2)]):
    images = rng.normal(size=shape).astype("float32")
    np.savez(f"call{number}.npz", x=images, y=model.predict(images))
