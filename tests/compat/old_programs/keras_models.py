"""Trains a convnet and an LSTM with Keras 1.2.2 or 2.2.4, and reloads each in three ways."""

import keras
import numpy as np
from keras import layers, models
from keras.preprocessing.sequence import pad_sequences

rng = np.random.RandomState(0)
np.random.seed(0)
labels = rng.randint(2, size=64)

images = rng.normal(scale=0.3, size=(64, 8, 8, 1))
images[labels == 0, 3, :] += 1
images[labels == 1, :, 3] += 1
kernel = [3, 3] if keras.__version__ < "2" else [(3, 3)]
convnet = [
    layers.Conv2D(4, *kernel, activation="relu", input_shape=(8, 8, 1)),
    layers.BatchNormalization(momentum=0.5),
    layers.MaxPooling2D(),
    layers.Flatten(),
    layers.Dropout(0.2),
]

words = pad_sequences([[1 + label, *rng.randint(3, 6, size=rng.randint(1, 4))] for label in labels])
lstm = [layers.Embedding(6, 4, mask_zero=True), layers.LSTM(6)]

for name, body, x in [("convnet", convnet, images), ("lstm", lstm, words)]:
    model = models.Sequential([*body, layers.Dense(2, activation="softmax")])
    model.compile(keras.optimizers.Adam(0.03), "categorical_crossentropy", metrics=["accuracy"])
    y = np.eye(2)[labels]
    model.fit(x, y, 32, 15, verbose=0, callbacks=[keras.callbacks.EarlyStopping("loss", patience=15)])
    predicted = model.predict(x, 32)

    model.save("model.h5")
    model.save_weights("weights.h5")
    copies = [models.model_from_json(model.to_json()), models.model_from_yaml(model.to_yaml())]
    for copy in copies:
        copy.load_weights("weights.h5")
    copies.append(models.load_model("model.h5"))
    same = all(np.array_equal(copy.predict(x, 32), predicted) for copy in copies)
    print(name, np.mean(predicted.argmax(1) == labels), same)
