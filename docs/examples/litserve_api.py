"""A model in LitServe, with two inference workers.

python docs/examples/litserve_api.py 8000
"""

import sys
import time

import litserve

from stepwatch import DimensionSchema, StepwatchMiddleware, configure, instrument_handler

OPTIONS = {
    "name": "doubler",
    "schema": DimensionSchema(model_name="doubler", model_routes=["/predict"]),
}


class Doubler(litserve.LitAPI):
    def setup(self, device):
        configure(**OPTIONS)  # In each inference worker, to join the server's totals.

    def decode_request(self, request):
        return request["input"]

    def predict(self, number):
        time.sleep(0.03)  # Stands in for the model.
        return 2 * number

    def encode_response(self, output):
        return {"output": output}


if __name__ == "__main__":
    server = litserve.LitServer(
        instrument_handler(Doubler()),
        workers_per_device=2,
        middlewares=[(StepwatchMiddleware, OPTIONS)],
    )
    server.run(host="127.0.0.1", port=sys.argv[1], generate_client_file=False)
