"""Serves a scikit-learn classifier of handwritten digits.

uvicorn digits:app --app-dir docs/examples
"""

from fastapi import FastAPI, HTTPException
from sklearn.datasets import load_digits
from sklearn.svm import SVC

from stepwatch import instrument, timed_step


class Handler:
    def __init__(self):
        # The last 300 images are left for clients to send.
        digits = load_digits()
        self.model = SVC().fit(digits.data[:-300] / 16, digits.target[:-300])

    @timed_step
    def preprocess(self, images):
        if not images or any(len(image) != 64 for image in images):
            raise HTTPException(400, "Send images of 64 pixels each.")
        return [[pixel / 16 for pixel in image] for image in images]

    @timed_step
    def predict(self, rows):
        return self.model.predict(rows)

    @timed_step
    def postprocess(self, labels):
        return {"predictions": labels.tolist()}


handler = Handler()
app = FastAPI()


@app.post("/v1/models/digits:predict")
def predict(body: dict[str, list[list[float]]]):
    return handler.postprocess(handler.predict(handler.preprocess(body.get("instances"))))


app = instrument(app, model_name="digits", model_version="1", enable_latency_logging=True)
