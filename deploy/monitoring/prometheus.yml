global:
  scrape_interval: 10s

scrape_configs:
  # Any one gateway reports the whole stack, so scraping several would count everything several times.
  - job_name: intarsia
    static_configs:
      - targets: ["gateway:8000"]
