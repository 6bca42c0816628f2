"""A model in KServe's own server.

python docs/examples/kserve_model.py --workers 2
"""

import time

import kserve

from stepwatch import current_request_id, instrument, instrument_handler, request

# At module level, because each worker imports this file and then finds the app by name.
kserve.model_server.app = instrument(kserve.model_server.app, metrics_path="/metrics")


class Doubler(kserve.Model):
    def predict(self, payload, headers=None):
        time.sleep(0.03)  # Stands in for the model.
        if isinstance(payload, dict):
            return {"predictions": [2 * number for number in payload["instances"]]}
        numbers = 2 * payload.inputs[0].as_numpy()
        output = kserve.InferOutput("doubled", list(numbers.shape), "INT32", numbers.tolist())
        return kserve.InferResponse(payload.id or current_request_id(), self.name, [output])

    async def __call__(self, body, headers=None, **options):
        """Only for gRPC, whose calls do not pass through the app."""
        if current_request_id():
            return await super().__call__(body, headers, **options)
        with request((headers or {}).get("x-request-id"), model_name=self.name):
            return await super().__call__(body, headers, **options)


if __name__ == "__main__":
    model = Doubler("doubler")
    model.ready = True
    kserve.ModelServer().start([instrument_handler(model, model_name=model.name)])
