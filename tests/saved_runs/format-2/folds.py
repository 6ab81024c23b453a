import sys
import time

x = float(sys.argv[1].removeprefix("--x="))
print("step=0 loss=9\nstep=1 loss=8", flush=True)
time.sleep(0.3)
for fold in range(2):
    for step in (1, 2):
        print(f'{{"step": {step}, "loss": {x + fold + 1 / step}}}')
