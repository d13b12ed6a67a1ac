"""What prefill and decode nodes share: controller streams, load reports and the step loop."""
